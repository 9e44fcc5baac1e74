# apt's indexes are still fresh from runtime.yaml.
- name: Update the kernel
  hosts: all
  serial: "{{ batches }}"
  gather_facts: false
  connection: local
  tasks:
    - import_tasks: tasks/drain.yaml
    - import_tasks: tasks/run.yaml
      vars: {argv: [apt-get, install, --yes, "{{ package }}"]}
    - import_tasks: tasks/run.yaml
      vars: {argv: [systemctl, reboot]}
    - import_tasks: tasks/await.yaml
      vars:
        reports:
          kernelVersion: "{{ reported }}"
          bootID: "$(cat {{ root }}/proc/sys/kernel/random/boot_id)"
    - name: Wait for a control plane's pods
      ansible.builtin.command: >-
        kubectl wait pods --namespace=kube-system --field-selector=spec.nodeName={{ inventory_hostname }}
        --timeout=5m --for=condition=Ready
      when: inventory_hostname in control_planes
    - import_tasks: tasks/uncordon.yaml

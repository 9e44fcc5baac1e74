- name: Upgrade every API server before any kubelet
  hosts: "{{ control_planes }}"
  serial: 1
  gather_facts: false
  connection: local
  tasks:
    - import_tasks: tasks/download.yaml
      vars: {binaries: [kubeadm]}
    - import_tasks: tasks/run.yaml
      vars: {argv: [kubeadm, upgrade, apply, "{{ version }}", --yes]}
      when: inventory_hostname == control_planes[0]
    - import_tasks: tasks/run.yaml
      vars: {argv: [kubeadm, upgrade, node]}
      when: inventory_hostname != control_planes[0]

- name: Upgrade the worker nodes, and every kubelet
  hosts: all
  serial: "{{ batches }}"
  gather_facts: false
  connection: local
  tasks:
    - when: inventory_hostname not in control_planes
      block:
        - import_tasks: tasks/download.yaml
          vars: {binaries: [kubeadm]}
        - import_tasks: tasks/run.yaml
          vars: {argv: [kubeadm, upgrade, node]}
    - import_tasks: tasks/drain.yaml
    - import_tasks: tasks/download.yaml
      vars: {binaries: [kubelet, kubectl]}
    - import_tasks: tasks/run.yaml
      vars: {argv: [systemctl, restart, kubelet]}
    - import_tasks: tasks/await.yaml
      vars: {reports: {kubeletVersion: "{{ version }}"}}
    - import_tasks: tasks/uncordon.yaml

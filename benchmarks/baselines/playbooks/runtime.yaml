- name: Update the container runtime
  hosts: all
  serial: "{{ batches }}"
  gather_facts: false
  connection: local
  tasks:
    - import_tasks: tasks/run.yaml
      vars: {argv: [apt-get, update]}
    - import_tasks: tasks/drain.yaml
    - import_tasks: tasks/run.yaml
      vars: {argv: [apt-get, install, --yes, "{{ package }}"]}
    - import_tasks: tasks/run.yaml
      vars: {argv: [systemctl, restart, containerd]}
    - import_tasks: tasks/await.yaml
      vars: {reports: {containerRuntimeVersion: "{{ reported }}"}}
    - import_tasks: tasks/uncordon.yaml

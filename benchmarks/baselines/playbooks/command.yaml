- hosts: all
  serial: "{{ batches }}"
  gather_facts: false
  connection: local
  tasks:
    - import_tasks: tasks/drain.yaml
    - import_tasks: tasks/run.yaml
      vars: {argv: [/usr/bin/kubeadm, upgrade, node]}
    - import_tasks: tasks/uncordon.yaml

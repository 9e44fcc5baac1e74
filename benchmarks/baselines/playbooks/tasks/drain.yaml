- name: Drain
  ansible.builtin.command:
    argv: [kubectl, drain, "{{ inventory_hostname }}", --ignore-daemonsets]

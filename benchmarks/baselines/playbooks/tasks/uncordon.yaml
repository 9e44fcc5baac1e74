- name: Uncordon
  ansible.builtin.command:
    argv: [kubectl, uncordon, "{{ inventory_hostname }}"]

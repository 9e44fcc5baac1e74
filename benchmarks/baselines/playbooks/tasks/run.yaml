- name: Run a command on the node
  ansible.builtin.uri:
    url: "{{ machines }}/actions/execute"
    method: POST
    body_format: json
    body: {node: "{{ inventory_hostname }}", argv: "{{ argv }}"}
    use_proxy: false
    timeout: 300
  register: ran
  failed_when: ran.json.exit_code != 0

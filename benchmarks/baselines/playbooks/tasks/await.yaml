- name: Wait until the Node reports the change, and is Ready
  ansible.builtin.shell: >-
    {% for field, value in reports.items() %}
    kubectl wait node/{{ inventory_hostname }} --timeout=5m --for=jsonpath='{.status.nodeInfo.{{ field }}}'={{ value }} &&
    {% endfor %}
    kubectl wait node/{{ inventory_hostname }} --timeout=5m --for=condition=Ready

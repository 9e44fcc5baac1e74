- name: Install binaries of the release
  ansible.builtin.get_url:
    url: "{{ releases }}/{{ version }}/bin/linux/amd64/{{ item }}"
    checksum: "sha256:{{ releases }}/{{ version }}/bin/linux/amd64/{{ item }}.sha256"
    dest: "{{ root }}/usr/bin/{{ item }}"
    mode: "0755"
    use_proxy: false
  loop: "{{ binaries }}"

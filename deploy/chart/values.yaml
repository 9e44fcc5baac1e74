# The image built from the Dockerfile, with its tag. Workers run it, and so do agents unless pythonImage is set.
image: ""
# A stock Python image for agents, such as the Dockerfile's PYTHON_IMAGE, with its digest. It is a far smaller pull.
pythonImage: ""
# Secrets in the release's namespace, as in a pod: [{name: registry}]. Workers, agents and the CRD hook use them.
imagePullSecrets: []

# Each API brings its own permissions. Stop upstream's controller before you switch one on.
apis:
  kubeadm: true
  node-rollout: true
  # It may edit kubeadm's three ConfigMaps and kube-proxy's DaemonSet.
  reconfigure: true
  # It works through kubeadm and node-rollout.
  maintenance-policy: false
  # It makes this cluster the hub of a fleet.
  fleet: false
  eks-anywhere: false
  node-observability: false
  gardener: false
  dataplane: false

# Install the CRDs that the cluster lacks. One that Slipway did not install is left alone.
installCrds: true

temporal:
  address: ""
  namespace: default
  # Clusters that share a Temporal namespace each need their own task queue.
  taskQueue: slipway
  tls: false
  # A Secret with the key api-key.
  apiKeySecret: ""
  # A Secret with ca.crt, and with tls.crt and tls.key if clientCertificate is true.
  tlsSecret: ""
  clientCertificate: false
  # Trust the system's CAs, and need no ca.crt. Temporal Cloud's certificate is a public one.
  publicCa: false
  # In place of address: one Temporal pod, with its database on a volume. docs/reference/install.md says what that trades away.
  server:
    enabled: false
    image: docker.io/temporalio/temporal:1.7.0
    # The volume must be able to follow the pod to another node. Empty means the cluster's default class.
    storageClass: ""
    size: 5Gi
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 2Gi}

# Rollout options for resources that do not set them, such as {drain-delete-emptydir-data: true}.
defaultOptions: {}

# How workers reach the outside. The cluster's own API server is never reached through it.
proxy:
  http: ""
  https: ""
  noProxy: ""

replicas: 2

# Workers that run the data plane's playbooks. Give them an image that has your collections.
ansible:
  replicas: 0
  image: ""
  nodeSelector: {}
  podLabels: {}
  podAnnotations: {}
  dnsPolicy: ""
  dnsConfig: {}
  volumes: []
  volumeMounts: []
  # Added to the env below, for these workers alone.
  env: []

# More variables for the workers, such as SLIPWAY_RELEASE_URL, in the form of a container's env.
env: []

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}

# For the main workers' pods. An emptyDir among the volumes holds up the drain of the worker's own node.
podLabels: {}
podAnnotations: {}
dnsPolicy: ""
dnsConfig: {}
volumes: []
volumeMounts: []

# Let the cluster choose the pods' uid, in place of 65532. On OpenShift that happens without this.
arbitraryUid: false

# By default the chart makes a class of high priority that never preempts another pod.
priorityClassName: ""

nodeSelector: {}
# With these, a worker has somewhere to run even when the only node is cordoned.
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}

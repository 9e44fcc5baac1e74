# Temporal on PostgreSQL, its UI, and a worker for the cluster in your kubeconfig. See docs/reference/install.md.
name: slipway

services:
  postgres:
    image: postgres:16.10
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for Temporal's database}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --username=temporal, --host=127.0.0.1]
      interval: 2s
      retries: 30

  temporal:
    image: temporalio/auto-setup:1.29.1
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD}
      DEFAULT_NAMESPACE_RETENTION: 2160h
      SKIP_ADD_CUSTOM_SEARCH_ATTRIBUTES: "true"
    ports:
      - 127.0.0.1:7233:7233
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, --namespace=default, --address=temporal:7233]
      interval: 3s
      retries: 60

  search-attributes:
    image: temporalio/auto-setup:1.29.1
    restart: on-failure
    depends_on:
      temporal: {condition: service_healthy}
    entrypoint: [temporal, operator, search-attribute, create, --address=temporal:7233]
    command:
      - --name=SlipwayKind
      - --type=Keyword
      - --name=SlipwayNamespace
      - --type=Keyword
      - --name=SlipwayName
      - --type=Keyword
      - --name=SlipwayNode
      - --type=Keyword

  ui:
    image: temporalio/ui:2.48.1
    restart: unless-stopped
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:8233:8080

  worker:
    build: .
    restart: unless-stopped
    depends_on:
      temporal: {condition: service_healthy}
    # Your own uid, so that the worker can read your kubeconfig.
    user: ${SLIPWAY_UID:-1000}
    environment:
      KUBECONFIG: /kubeconfig
      TEMPORAL_ADDRESS: temporal:7233
      SLIPWAY_WAIT_FOR_CLUSTER: "true"
      # For a namespace that was created with a shorter one.
      SLIPWAY_RETENTION: 90d
      SLIPWAY_APIS: ${SLIPWAY_APIS:-kubeadm,node-rollout,reconfigure}
      SLIPWAY_AGENT_IMAGE: ${SLIPWAY_AGENT_IMAGE:-}
      SLIPWAY_PYTHON_IMAGE: ${SLIPWAY_PYTHON_IMAGE:-}
    volumes:
      - ${KUBECONFIG:-~/.kube/config}:/kubeconfig:ro

volumes:
  postgres:

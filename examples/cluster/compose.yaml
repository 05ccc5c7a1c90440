# Two workers, PostgreSQL and Temporal. UNTRIED: Compose accepts this file, but its images have
# never been built or started. See docs/deploying.md.
name: harness-host

x-host: &host
  build:
    context: ../..
    dockerfile: examples/cluster/Dockerfile
  environment:
    DATABASE_URL: postgresql://postgres@postgres/postgres
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    OPENAI_API_KEY: ${OPENAI_API_KEY:?the workers need a key}
  depends_on:
    postgres: { condition: service_healthy }
    temporal: { condition: service_healthy }
  init: true

x-worker: &worker
  <<: *host
  command: [worker, --drain, "30"]
  # The drain, and then the time that a host may take to stop its turns and its children.
  stop_grace_period: 70s
  restart: unless-stopped

services:
  # Each worker has a state directory of its own, and all have the same workspace.
  worker-1:
    <<: *worker
    volumes: [state-1:/home/agent/state, workspace:/home/agent/workspace]
  worker-2:
    <<: *worker
    volumes: [state-2:/home/agent/state, workspace:/home/agent/workspace]

  # For commands, as in: docker compose run --rm cli run --detach --session a "Hello"
  cli:
    <<: *host
    profiles: [cli]

  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # The development server, which keeps nothing. That loses no turn, since PostgreSQL has them all.
  temporal:
    image: temporalio/temporal:1.7.0
    command: [server, start-dev, --ip, 0.0.0.0]
    healthcheck:
      test: [CMD, temporal, workflow, count]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
  state-1:
  state-2:
  workspace:

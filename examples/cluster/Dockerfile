# A worker with Codex. UNTRIED, as compose.yaml says. Build it from the root of the project.
FROM python:3.13-slim
RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source pip install --no-cache-dir '/source[codex,temporal]'
COPY examples/cluster/config.json5 /etc/harness-host.json5

RUN useradd --create-home agent
USER agent
# A new volume takes the owner of the folder that it is mounted on.
RUN mkdir /home/agent/state /home/agent/workspace
WORKDIR /home/agent/workspace
ENV HARNESS_HOST_CONFIG=/etc/harness-host.json5 HARNESS_HOST_HOME=/home/agent/state
ENTRYPOINT ["harness-host"]

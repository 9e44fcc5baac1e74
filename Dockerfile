# The worker's image, which runs as 65532. Agents can run it too, as root. .dockerignore keeps the lab out.
ARG PYTHON_IMAGE=docker.io/library/python:3.13.7-slim-trixie@sha256:5f55cdf0c5d9dc1a415637a5ccc4a9e18663ad203673173b8cda8f8dcacef689
FROM $PYTHON_IMAGE AS build
ENV PIP_NO_CACHE_DIR=1
COPY requirements /requirements
RUN python -m venv /opt/build \
    && /opt/build/bin/pip install --no-deps --require-hashes --requirement /requirements/build.txt \
    && python -m venv /opt/slipway \
    && /opt/slipway/bin/pip install --no-deps --require-hashes --requirement /requirements/image.txt
COPY . /source
RUN /opt/build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /source \
    && /opt/slipway/bin/pip install --no-deps --no-index /wheel/*.whl \
    && /opt/slipway/bin/pip check

FROM $PYTHON_IMAGE
# util-linux has the agent's nsenter, and Ansible needs ssh, which needs its user to have a name.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client util-linux \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --home-dir /dev/shm --no-create-home slipway
COPY --from=build /opt/slipway /opt/slipway
ENV PATH=/opt/slipway/bin:$PATH
USER 65532
ENTRYPOINT ["slipway"]
CMD ["worker"]

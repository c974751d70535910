# BASE is any image with Python 3.11 or later and its venv module. It must have glibc, as NVIDIA's libraries do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
USER 0
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY deploy/chart deploy/chart
COPY src src
RUN python3 -m venv /opt/gpuherd \
    && /opt/gpuherd/bin/pip install --no-cache-dir --constraint constraints.txt . \
    && /opt/gpuherd/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/gpuherd /opt/gpuherd
ENV PATH=/opt/gpuherd/bin:/usr/local/bin:/usr/bin:/bin
# A number, so that a kubelet can tell that it is not root. The chart runs the agent alone as root.
USER 65532:65532
ENTRYPOINT ["gpuherd"]
CMD ["--help"]

# BASE is any image with Python 3.11 or later and its venv module. It must have glibc, as NVIDIA's libraries do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
USER 0
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY deploy/chart deploy/chart
COPY src src
RUN python3 -m venv /opt/gpuherd \
    && /opt/gpuherd/bin/pip install --no-cache-dir --no-compile --constraint constraints.txt . \
    && /opt/gpuherd/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
USER 0
COPY --from=build /opt/gpuherd /opt/gpuherd
# On a read-only root, Python would compile at each start, which adds 11 MB to the agent's peak.
# Bytecode is checked by hash, since layers do not keep file times exactly.
RUN python3 -m compileall -q -f -j 0 --invalidation-mode checked-hash -x '/(tests?|lib2to3|idlelib)/' \
    /opt/gpuherd/lib "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
ENV PATH=/opt/gpuherd/bin:/usr/local/bin:/usr/bin:/bin
# A number, so that a kubelet can tell that it is not root. The chart runs the agent alone as root.
USER 65532:65532
ENTRYPOINT ["gpuherd"]
CMD ["--help"]

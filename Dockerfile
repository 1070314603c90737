# One image for the operator, the routers and the connector's payload. It holds no vLLM.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY . /src
RUN python3 -m venv /opt/kvpush \
 && /opt/kvpush/bin/pip install --no-cache-dir --constraint /src/requirements/dev.txt /src

FROM ${BASE}
COPY --from=build /opt/kvpush /opt/kvpush
ENV PATH=/opt/kvpush/bin:${PATH}
USER 65532
RUN kvpush --version
ENTRYPOINT ["kvpush"]

FROM python:3.12-slim AS build
RUN python -m venv /opt/pd-proxy
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY lua lua
COPY proxy proxy
RUN /opt/pd-proxy/bin/pip install --no-cache-dir --constraint constraints.txt '.[kubernetes,otel]'

FROM python:3.12-slim
COPY --from=build /opt/pd-proxy /opt/pd-proxy
ENV PATH=/opt/pd-proxy/bin:$PATH PD_PROXY_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["pd-proxy"]

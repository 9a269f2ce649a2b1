# Runs on simulated engines as it is. For real ones, copy .env.example to .env.
name: pd-proxy

x-checks: &checks
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 20s

x-simulated-engine: &simulated-engine
  build: .
  command: [sim, --host, 0.0.0.0, --port, "8100"]
  scale: ${SIMULATED_ENGINES:-1}
  restart: unless-stopped
  healthcheck:
    <<: *checks
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8100/health')"]

services:
  nginx:
    image: nginx:1.28-alpine
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8080
    depends_on:
      proxy:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 130s
    ulimits:
      nofile: 65536
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8080/livez"]

  proxy:
    build: .
    command: [serve]
    scale: 3
    env_file:
      - path: .env
        required: false
    volumes:
      # The folder, since an editor replaces the file, which a mount of the file would not follow.
      - ./deploy/config:/etc/pd-proxy:ro
    environment:
      PD_PROXY_CONFIG: /etc/pd-proxy/fleet.yaml
      # deploy/nginx.conf expects these two.
      PD_PROXY_HOST: 0.0.0.0
      PD_PROXY_PORT: "8000"
      PD_PROXY_REDIS_URL: ${PD_PROXY_REDIS_URL:-redis://redis:6379}
      PD_PROXY_PREFILL: ${PD_PROXY_PREFILL-prefill-1:8100,prefill-2:8100}
      PD_PROXY_DECODE: ${PD_PROXY_DECODE-decode-1:8100,decode-2:8100}
      # `true` shows /ui to whoever reaches nginx. With PD_PROXY_ADMIN_KEY, the page asks for that.
      PD_PROXY_STATUS_OPEN: ${PD_PROXY_STATUS_OPEN:-false}
    extra_hosts:
      - host.docker.internal:host-gateway
    depends_on:
      redis:
        condition: service_healthy
    restart: unless-stopped
    # More than --shutdown-delay and --shutdown-grace together.
    stop_grace_period: 130s
    ulimits:
      nofile: 65536
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/readyz')"]

  redis:
    image: redis:8-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    restart: unless-stopped
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, ping]

  prefill-1: *simulated-engine
  prefill-2: *simulated-engine
  decode-1: *simulated-engine
  decode-2: *simulated-engine

volumes:
  redis:

# kubectl apply --namespace NAMESPACE-OF-THE-ENGINES -f deploy/kubernetes.yaml
# docs/kubernetes.md says what to change first.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pd-proxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pd-proxy
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pd-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pd-proxy
subjects:
  - kind: ServiceAccount
    name: pd-proxy
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pd-proxy
spec:
  replicas: 3
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pd-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pd-proxy
    spec:
      serviceAccountName: pd-proxy
      # Or the Service below would set PD_PROXY_PORT, which is --port, to tcp://...
      enableServiceLinks: false
      # More than --shutdown-delay and --shutdown-grace together.
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: pd-proxy
      containers:
        - name: pd-proxy
          image: pd-proxy:0.1.0 # built from the Dockerfile
          args:
            - --kubernetes
            - --prefiller-labels=app=prefill
            - --decoder-labels=app=decode
            - --mixed-labels=app=mixed
            # Time for every node to stop sending new connections to a terminating replica.
            - --shutdown-delay=10
          env:
            - name: PD_PROXY_REDIS_URL
              value: redis://pd-proxy-redis:6379
          envFrom:
            # For PD_PROXY_API_KEY, PD_PROXY_ADMIN_KEY and PD_PROXY_BACKEND_API_KEY.
            - secretRef:
                name: pd-proxy
                optional: true
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 1
            failureThreshold: 60
          # Never /health, which fails on all replicas as soon as one engine does.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # No CPU limit: throttling would stall every stream of the replica.
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: pd-proxy
spec:
  selector:
    app.kubernetes.io/name: pd-proxy
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pd-proxy
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: pd-proxy
---
# One Redis with no volume: the replicas serve on without it, and refill it when it is back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pd-proxy-redis
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would split the replicas between them
  selector:
    matchLabels:
      app.kubernetes.io/name: pd-proxy-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pd-proxy-redis
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:8-alpine
          args: [redis-server, --save, "", --maxmemory-policy, noeviction]
          ports:
            - name: redis
              containerPort: 6379
          readinessProbe:
            exec:
              command: [redis-cli, -e, ping]
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: pd-proxy-redis
spec:
  selector:
    app.kubernetes.io/name: pd-proxy-redis
  ports:
    - name: redis
      port: 6379
      targetPort: redis
---
# Whoever can write to Redis can add a backend, and so receive prompts.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pd-proxy-redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: pd-proxy-redis
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: pd-proxy
      ports:
        - port: redis

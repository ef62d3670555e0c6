# Two replicas, a trainer and a Redis. Read docs/docker.md first: you supply the images and the
# secret. With a Redis of your own, set its URL below and delete the last two objects.

apiVersion: v1
kind: ConfigMap
metadata:
  name: nextitem
data: # any of docs/settings.md; the replicas and the trainer must agree
  NEXTITEM_KEY_PREFIX: nextitem
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nextitem
spec:
  replicas: 2
  strategy: # a migration of the stored data refuses to run beside an older replica
    type: Recreate
  selector:
    matchLabels: { app: nextitem }
  template:
    metadata:
      labels: { app: nextitem }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would be variables that start with NEXTITEM_
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: serve
          image: nextitem-serve:TAG
          imagePullPolicy: IfNotPresent
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          ports:
            - { name: http, containerPort: 8000 }
          envFrom:
            - configMapRef: { name: nextitem }
          env:
            - name: NEXTITEM_API_KEY
              valueFrom: { secretKeyRef: { name: nextitem, key: NEXTITEM_API_KEY } }
            - name: NEXTITEM_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: nextitem, key: NEXTITEM_ADMIN_KEY } }
            - name: NEXTITEM_WRITE_KEY
              valueFrom: { secretKeyRef: { name: nextitem, key: NEXTITEM_WRITE_KEY, optional: true } }
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: nextitem, key: REDIS_PASSWORD } }
            - name: NEXTITEM_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@nextitem-redis:6379
          # A replica answers once it has migrated the data, and fetched the model and catalogue.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # new requests still arrive until every node has dropped this pod
              exec: { command: [sleep, "5"] }
          resources: # a swap holds two models for a moment
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: nextitem
spec:
  selector: { app: nextitem }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nextitem
spec:
  minAvailable: 1
  selector:
    matchLabels: { app: nextitem }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nextitem-trainer
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: { app: nextitem-trainer }
  template:
    metadata:
      labels: { app: nextitem-trainer }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: train
          image: nextitem-train:TAG
          imagePullPolicy: IfNotPresent
          args: [train, --watch]
          envFrom:
            - configMapRef: { name: nextitem }
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: nextitem, key: REDIS_PASSWORD } }
            - name: NEXTITEM_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@nextitem-redis:6379
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "4", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nextitem-redis
spec:
  serviceName: nextitem-redis
  replicas: 1
  selector:
    matchLabels: { app: nextitem-redis }
  template:
    metadata:
      labels: { app: nextitem-redis }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:8-alpine
          command: [redis-server]
          args:
            - --dir
            - /data
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --maxmemory
            - 2gb # half of the limit, since rewriting the append-only file can take as much again
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(REDISCLI_AUTH)
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: nextitem, key: REDIS_PASSWORD } }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            exec: { command: [sh, -c, "redis-cli ping | grep -q PONG"] }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: events, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: events
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: nextitem-redis
spec:
  clusterIP: None
  selector: { app: nextitem-redis }
  ports:
    - { name: redis, port: 6379, targetPort: redis }

# Runs a containerized bento. docs/operations.md says how to build the image and create the secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fire-lookout
  labels: {app.kubernetes.io/name: fire-lookout}
spec:
  # Each replica has its own drift history, and this claim can be mounted by one node at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: fire-lookout}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fire-lookout}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1034  # the user of BentoML's images
        runAsGroup: 1034
        fsGroup: 1034
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: registry.example.com/fire-lookout:VERSION
          # The launcher opens the HTTP port alone. The image's own entry point also opens a supervisor's ports.
          command: [/app/.venv/bin/python, -P, /home/bentoml/bento/src/pipelines/serving/launch.py]
          args: [--host, 0.0.0.0, --port, "3000"]
          ports:
            - {name: http, containerPort: 3000}
          env:
            - name: LOOKOUT_TOKEN
              valueFrom:
                secretKeyRef: {name: fire-lookout, key: token}
            - name: LOOKOUT_METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: fire-lookout, key: metrics-token}
            - {name: LOOKOUT_MONITORING_DIRECTORY, value: /monitoring}
          volumeMounts:
            - {name: monitoring, mountPath: /monitoring}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service stops routing to this pod
      volumes:
        - name: monitoring
          persistentVolumeClaim: {claimName: fire-lookout-monitoring}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fire-lookout-monitoring
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: fire-lookout
  labels: {app.kubernetes.io/name: fire-lookout}
spec:
  selector: {app.kubernetes.io/name: fire-lookout}
  ports:
    - {name: http, port: 3000, targetPort: http}

# Replicas that each fit on one host. See docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
    spec:
      # Or the Service below would set variables that look like Lockstep's own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before the drain, the drain, and time to exit.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lockstep
          image: lockstep:cuda
          args:
            - serve
            - Qwen/Qwen3-8B
            - --tensor-parallel-size=1
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=300
          env:
            - name: LOCKSTEP_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: lockstep, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          # Half an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /health, which fails during a drain. A server whose engine fails exits by itself.
          livenessProbe:
            httpGet: {path: /load, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The drain refuses new requests, so first let the Service stop sending them.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /home/lockstep/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector:
    app.kubernetes.io/name: lockstep
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep

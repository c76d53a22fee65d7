# Replicas that each span hosts, with a pipeline stage in each pod. See docs/kubernetes.md.
# Leader and workers run the same command, and take their places from the variables LWS_*.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: lockstep-stages
spec:
  replicas: 1
  # The leader is not ready until its workers have joined, so they cannot wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: lockstep-stages
          app.kubernetes.io/component: leader
      spec:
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
              - Qwen/Qwen3-235B-A22B-FP8
              - --tensor-parallel-size=4
              - --pipeline-parallel-size=$(LWS_GROUP_SIZE)
              - --distributed-timeout-seconds=1800
              - --host=0.0.0.0
              - --port=8000
              - --shutdown-timeout=300
            env:
              - name: LOCKSTEP_JOB_TOKEN
                valueFrom:
                  secretKeyRef: {name: lockstep, key: job-token}
              - name: LOCKSTEP_API_KEY
                valueFrom:
                  secretKeyRef: {name: lockstep, key: api-key}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: lockstep, key: hf-token, optional: true}
            resources:
              requests: {cpu: "16", memory: 64Gi}
              limits: {memory: 128Gi, nvidia.com/gpu: 4}
            ports:
              - {name: http, containerPort: 8000}
            # Two hours for the workers to come, and to download and load.
            startupProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              failureThreshold: 1440
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            # Not /health, which fails during a drain. The ranks watch each other, and exit on a fault.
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
    # Workers serve no HTTP, so they have no probes.
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: lockstep-stages
          app.kubernetes.io/component: worker
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        # A worker sits out its SIGTERM, and exits when the leader has drained.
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
              - Qwen/Qwen3-235B-A22B-FP8
              - --tensor-parallel-size=4
              - --pipeline-parallel-size=$(LWS_GROUP_SIZE)
              - --distributed-timeout-seconds=1800
              - --host=0.0.0.0
              - --port=8000
              - --shutdown-timeout=300
            env:
              - name: LOCKSTEP_JOB_TOKEN
                valueFrom:
                  secretKeyRef: {name: lockstep, key: job-token}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: lockstep, key: hf-token, optional: true}
            resources:
              requests: {cpu: "16", memory: 64Gi}
              limits: {memory: 128Gi, nvidia.com/gpu: 4}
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
# The name lockstep-stages is taken by the headless Service through which the pods find each other.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-leaders
spec:
  selector:
    app.kubernetes.io/name: lockstep-stages
    app.kubernetes.io/component: leader
  ports:
    - {name: http, port: 8000, targetPort: http}

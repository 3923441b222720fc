# mmserve on Kubernetes 1.30 or later, one GPU a pod. It needs a Secret `mmserve` with an `api-key`.
# Nodes need NVIDIA's driver 580 or later: on GKE, make the pool with gpu-driver-version=latest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for a spare GPU
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: {app: mmserve}
  template:
    metadata:
      labels: {app: mmserve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 80 # preStop, then --drain-timeout, then time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: mmserve
          image: registry.example.com/mmserve:0.2.0 # where you pushed it
          args:
            - --model-path=HuggingFaceTB/SmolVLM-256M-Instruct
            - --device=cuda # so that a pod without its GPU fails, and does not serve slowly
            - --image-decoders=6 # or it would count all of the node's cores as its own
            - --drain-timeout=60
          env:
            - name: MMSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: mmserve, key: api-key}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64} # where GKE mounts the driver
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "8", memory: 32Gi} # no CPU limit: a throttled worker stalls the GPU
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          startupProbe: # half an hour to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          livenessProbe: # passes during a recovery and a drain, which a restart would cut short
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            preStop: # after SIGTERM new requests get 503, so let the Service drop the pod first
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}} # a persistent one spares each new pod the download
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}} # only NCCL needs it
---
apiVersion: v1
kind: Service
metadata:
  name: mmserve
spec:
  selector: {app: mmserve}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: mmserve}

# Untested: this has not been applied to a Kubernetes cluster. It needs KubeRay 1.6 or later, and the Dockerfile's image.
#
#   kubectl create secret generic impasto-key --from-literal=key="$(openssl rand -hex 24)"
#   kubectl apply -f examples/kuberay.yaml
#
# The server runs in the head's pod. It asks Ray for a GPU for each replica, and Ray's autoscaler adds and removes pods.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: impasto
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # keeps replicas off the server's cores
    template:
      metadata:
        labels:
          app: impasto-server
      spec:
        terminationGracePeriodSeconds: 90  # longer than --drain-timeout
        securityContext:
          fsGroup: 1000
        containers:
          - name: head
            image: impasto:latest
            command: [bash, -c]
            # The server is the container's main process, so that SIGTERM drains it while Ray still runs.
            # The device is named, since there may be no GPU node yet for `auto` to find.
            args:
              - |
                ulimit -n 65536
                eval "${KUBERAY_GEN_RAY_START_CMD/--block/}" &&
                exec impasto serve Wan-AI/Wan2.1-T2V-1.3B-Diffusers --host 0.0.0.0 --device cuda \
                  --ray-address auto --ray-cpus 4 --min-replicas 1 --max-replicas 16 \
                  --max-queue-size 1000 --retention-gb 80
            env:
              - name: IMPASTO_API_KEY
                valueFrom:
                  secretKeyRef: {name: impasto-key, key: key}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: jobs, mountPath: /data}
        volumes:
          - name: jobs
            persistentVolumeClaim: {claimName: impasto-jobs}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: impasto:latest
              command: [bash, -c]
              args: ['ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
              resources:
                limits: {cpu: "4", memory: 48Gi, nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: impasto-jobs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: impasto
spec:
  selector:
    app: impasto-server
  ports:
    - {name: http, port: 30000}

# GLM-5.3-Flash under KubeRay 1.6 or later, with prefill and decode apart: a pod of four GPUs for each replica.
# Needs the image of configs/Dockerfile, GPUs of 141 GB or more, and in the same namespace:
#   glm-ray-cache  a ReadWriteMany claim of 400 GB or more, for the weights and the compiled kernels
#   glm-ray-keys   API keys: kubectl create secret generic glm-ray-keys --from-literal=keys=KEY1,KEY2
# Clients use the service glm-ray-serve-svc, on port 8000.
# Not run: it has not been applied to a cluster.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: glm-ray
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"   # so that a dead proxy is replaced in seconds
          RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "16" # and a busy one is not
    applications:
      - name: glm-ray
        import_path: glm_ray.app:build
        args:
          model: zai-org/GLM-5.3-Flash
          served_model_name: glm-5.3-flash
          tensor_parallel_size: 4
          mode: disaggregated
          device: cuda
          require_api_key: true
        deployments:
          - {name: Prefill, num_replicas: 1}
          - {name: Decode, num_replicas: 1}
          - {name: Ingress, num_replicas: 2}
          - name: Admission
            user_config: {max_queued_requests: 4096, max_queue_seconds: 300}
  rayClusterConfig:
    rayVersion: "2.61.0"                     # the image's. KubeRay refuses authOptions without it
    authOptions: {mode: token}               # Ray won't start without a token: KubeRay makes one for all the pods
    headGroupSpec:
      rayStartParams: {num-cpus: "2", num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image glm-ray:latest   # name the registry that you pushed it to
              imagePullPolicy: IfNotPresent  # or a node would never use its own copy of `latest`
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: &env
                - {name: GLM_RAY_API_KEY, valueFrom: {secretKeyRef: {name: glm-ray-keys, key: keys}}}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
          volumes: &volumes
            - {name: cache, persistentVolumeClaim: {claimName: glm-ray-cache}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2                          # one for each Prefill and Decode replica
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                imagePullPolicy: IfNotPresent
                env: *env
                # Add your RDMA device here. Without one, KV moves between pods over TCP.
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
                securityContext: {capabilities: {add: [IPC_LOCK]}}
                volumeMounts: *mounts
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes: *volumes

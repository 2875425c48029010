# GLM-5.2-FP8 on 96 GPUs under KubeRay 1.6 or later: prefill on H100s in two stages, and decode on H200s.
# docs/layouts.md has the model behind this ratio of pools. To see the memory plan:
#   glm-ray plan configs/kuberay/unlike-pools.yaml --host-memory 1536GiB --context 64K
# Needs the image of configs/Dockerfile, and 8 hosts of 8 H100s and 4 of 8 H200s, each with 2 TB of memory and 1 TB of disk.
# API keys go in the same namespace: kubectl create secret generic glm-ray-keys --from-literal=keys=KEY1,KEY2
# Clients use the service glm-ray-serve-svc, on port 8000.
# "Losing a node" in docs/deploying.md has variables for the head that make Ray give a lost node up sooner.
# Not run: it has not been applied to a cluster, and there has been no run on several GPUs, or with real weights.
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
          model: zai-org/GLM-5.2-FP8
          served_model_name: glm-5.2
          tensor_parallel_size: 8
          mode: disaggregated
          prefill: {accelerator_type: H100, pipeline_parallel_size: 2}
          decode: {accelerator_type: H200}
          device: cuda
          require_api_key: true
        deployments:
          - {name: Prefill, num_replicas: 4}
          - {name: Decode, num_replicas: 4}
          - {name: Ingress, num_replicas: 8}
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
            - {name: cache, emptyDir: {}}    # pods share no files. A new one downloads its layers again
    workerGroupSpecs:                        # Ray reads each pod's accelerator_type from its GPUs
      - groupName: h100
        replicas: 8                          # one for each stage of each Prefill replica
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}   # or your cloud's label
            containers: &workers
              - name: ray-worker
                image: *image
                imagePullPolicy: IfNotPresent
                env: *env
                # Add your RDMA device here. Without one, KV moves between pods over TCP. Stages need none.
                resources:                   # the host cache takes about half of the memory
                  limits: {cpu: "64", memory: 1536Gi, nvidia.com/gpu: "8"}
                securityContext: {capabilities: {add: [IPC_LOCK]}}
                volumeMounts: *mounts
            tolerations: &tolerations
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            volumes: *volumes
      - groupName: h200
        replicas: 4                          # one for each Decode replica
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
            containers: *workers
            tolerations: *tolerations
            volumes: *volumes

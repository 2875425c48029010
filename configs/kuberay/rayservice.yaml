# GLM-5.3-Flash under KubeRay, with prefill and decode apart: a pod of four cards for each replica.
# Needs the image of configs/Dockerfile, cards of 141 GB or more, and in the same namespace:
#   glm-ray-cache  a ReadWriteMany claim of 400 GB or more, for the weights and the compiled kernels
#   glm-ray-keys   a secret whose `keys` holds API keys, separated by commas
# Not run: it has not been applied to a cluster.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: glm-ray
spec:
  serveConfigV2: |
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
    headGroupSpec:
      rayStartParams: {num-cpus: "2", num-gpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image glm-ray:latest   # name the registry that you pushed it to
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
                env: *env
                # Add your RDMA device here. Without one, KV moves between pods over TCP.
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
                securityContext: {capabilities: {add: [IPC_LOCK]}}
                volumeMounts: *mounts
            volumes: *volumes

# Generated from operator/kvpush_operator/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: disaggregatedinferences.kvpush.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: kvpush.io
  scope: Namespaced
  names:
    kind: DisaggregatedInference
    plural: disaggregatedinferences
    singular: disaggregatedinference
    shortNames:
    - di
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
    - name: Prefill
      type: string
      jsonPath: .status.prefill.summary
    - name: Decode
      type: string
      jsonPath: .status.decode.summary
    - name: Model
      type: string
      jsonPath: .spec.model.uri
    - name: Zone
      type: string
      jsonPath: .status.zone
    - name: Problem
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].reason
      priority: 1
    - name: Connector
      type: string
      jsonPath: .spec.kvTransfer.connector
      priority: 1
    - name: Endpoint
      type: string
      jsonPath: .status.endpoint
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A model served by prefill and decode vLLM engines, with the KV cache pushed between them.
        required:
        - spec
        properties:
          spec:
            properties:
              model:
                properties:
                  uri:
                    description: 'Where the weights are: hf://org/name, s3://bucket/path or pvc://claim/path.'
                    maxLength: 1024
                    pattern: ^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?|s3://[a-z0-9][-a-z0-9.]+(/[A-Za-z0-9_][-A-Za-z0-9_.+=@]*)*/?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[A-Za-z0-9_][-A-Za-z0-9_.+=@]*)*/?)$
                    type: string
                  revision:
                    maxLength: 253
                    pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./:@+]*$
                    type: string
                    description: 'A hub commit, tag or branch, which is resolved only once. Elsewhere, any tag: change it
                      with the files.'
                  servedNames:
                    description: The model's names in the API. The default is the hub repository, or the last part of the
                      path.
                    items:
                      maxLength: 253
                      pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./:@+]*$|^[^-$\x00-\x20\x7f][^$\x00-\x1f\x7f]*$
                      type: string
                    maxItems: 16
                    type: array
                  tokenSecretRef:
                    properties:
                      name:
                        description: A Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: The key within that Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: A Hugging Face token, for gated or private models.
                  cacheClaimName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: A PersistentVolumeClaim that keeps hub downloads and vLLM's compile cache. All engines mount
                      it.
                  adapters:
                    description: LoRA adapters, which change with no restart. They need --enable-lora in engine.args.
                    items:
                      properties:
                        name:
                          description: What clients give as the request's model.
                          maxLength: 253
                          pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./:@+]*$
                          type: string
                        uri:
                          description: Where its files are, as in model.uri. A claim must be one that the engines already
                            mount.
                          maxLength: 1024
                          pattern: ^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?|s3://[a-z0-9][-a-z0-9.]+(/[A-Za-z0-9_][-A-Za-z0-9_.+=@]*)*/?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[A-Za-z0-9_][-A-Za-z0-9_.+=@]*)*/?)$
                          type: string
                        revision:
                          maxLength: 253
                          pattern: ^[A-Za-z0-9_][-A-Za-z0-9_./:@+]*$
                          type: string
                          description: As model.revision. To take new weights from the same uri, change it.
                      required:
                      - name
                      - uri
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, b.name == a.name))
                      message: an adapter's name is listed twice
                required:
                - uri
                type: object
                description: The model to serve.
              engine:
                properties:
                  image:
                    description: An unmodified vLLM image with NIXL, and with the EFA libraries for the LIBFABRIC backend.
                    maxLength: 512
                    pattern: ^[!-~]+$
                    type: string
                  args:
                    description: Flags for `vllm serve` in both roles. Those that prefill and decode must agree on belong
                      here.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - rule: '!self.matches(''^ *-[^= ]* |^--$'')'
                        message: 'each item is one flag or one value: write --flag=value, or --flag and the value as two items'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --tensor-parallel-size -tp''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets --tensor-parallel-size: use parallelism.tensor'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --model --revision --served-model-name''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets this flag: use model.uri, model.revision or model.servedNames'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --kv-transfer-config --kv-offloading-size''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets the KV connector, which this flag would replace: use kvTransfer or kvOffload'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --shutdown-timeout''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets --shutdown-timeout: use drainTimeoutSeconds'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --host --port --uds --grpc --headless --api-server-count -asc --api-key
                          --ssl-keyfile --ssl-certfile''.indexOf('' '' + name) < 0))'
                        message: 'engines serve plain HTTP to the router, from one process, at an address that kvpush sets:
                          remove the flag, and see router.service and router.apiKeySecretRef'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --config''.indexOf('' '' + name) < 0))'
                        message: 'a --config file could hold flags that kvpush sets: give each flag in args'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --data-parallel-size --data-parallel-size-local --data-parallel-rank --data-parallel-start-rank
                          --data-parallel-external-lb --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb --pipeline-parallel-size
                          --nnodes --node-rank -dp -dpl -dpn -dpr -dpe -dph -dpm -pp -n -r''.indexOf('' '' + name) < 0))'
                        message: 'kvpush lays engines out over GPUs and nodes: use parallelism.data, .pipeline and .tensor'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --decode-context-parallel-size --prefill-context-parallel-size -dcp -pcp''.indexOf(''
                          '' + name) < 0))'
                        message: context parallelism is not supported
                    maxItems: 128
                    type: array
                    x-kubernetes-validations:
                    - rule: size(self) == 0 || !(!self[0].startsWith('-'))
                      message: 'give only flags: kvpush supplies `vllm serve`, and the model comes from model.uri'
                  env:
                    description: Environment variables for both roles.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          type: string
                          x-kubernetes-validations:
                          - rule: '!(self in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT", "KVPUSH_ENGINE_NAME",
                              "KVPUSH_POD_UID", "KVPUSH_PAIRING_KEY", "KVPUSH_TOPOLOGY_FILE", "KVPUSH_EFAS", "KVPUSH_CACHE",
                              "KVPUSH_MODEL_COMMIT", "KVPUSH_SHAPE", "KVPUSH_FIRST_POD_HOST", "KVPUSH_PEERS", "KVPUSH_ADAPTERS_FILE",
                              "KVPUSH_ADAPTERS_FOLDER", "KVPUSH_PREFLIGHT", "KVPUSH_INTERNAL_KEY_FILE"])'
                            message: kvpush sets this variable
                          - rule: '!(self in ["VLLM_API_KEY"])'
                            message: 'a key on the engines would lock the router out: use router.apiKeySecretRef'
                          - rule: '!(self in ["VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"])'
                            message: 'kvpush numbers the data-parallel ranks: use parallelism.data'
                          - rule: '!(self in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"])'
                            message: libfabric aborts when this variable is set
                        value:
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: Where its value comes from, as in a container's env.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: set value or valueFrom, not both
                      - rule: self.name != 'VLLM_USE_RUST_FRONTEND' || (has(self.value) && self.value == '0')
                        message: 'vLLM''s Rust front end cannot load the routes that kvpush adds to an engine: remove VLLM_USE_RUST_FRONTEND'
                        fieldPath: .name
                    maxItems: 128
                    type: array
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: 'The engines'' ServiceAccount: for example, one that may read the S3 bucket.'
                  imagePullSecrets:
                    description: Secrets for pulling the images of engine and router pods.
                    items:
                      properties:
                        name:
                          description: A Secret in the resource's namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 16
                    type: array
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            description: Labels for the pods.
                            maxProperties: 128
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            description: Annotations for the pods.
                            maxProperties: 128
                            type: object
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        properties:
                          containers:
                            description: Changes to kvpush's container, and containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                        x-kubernetes-validations:
                                        - rule: '!(self in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT",
                                            "KVPUSH_ENGINE_NAME", "KVPUSH_POD_UID", "KVPUSH_PAIRING_KEY", "KVPUSH_TOPOLOGY_FILE",
                                            "KVPUSH_EFAS", "KVPUSH_CACHE", "KVPUSH_MODEL_COMMIT", "KVPUSH_SHAPE", "KVPUSH_FIRST_POD_HOST",
                                            "KVPUSH_PEERS", "KVPUSH_ADAPTERS_FILE", "KVPUSH_ADAPTERS_FOLDER", "KVPUSH_PREFLIGHT",
                                            "KVPUSH_INTERNAL_KEY_FILE"])'
                                          message: kvpush sets this variable
                                        - rule: '!(self in ["VLLM_API_KEY"])'
                                          message: 'a key on the engines would lock the router out: use router.apiKeySecretRef'
                                        - rule: '!(self in ["VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"])'
                                          message: 'kvpush numbers the data-parallel ranks: use parallelism.data'
                                        - rule: '!(self in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"])'
                                          message: libfabric aborts when this variable is set
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                        x-kubernetes-validations:
                                        - rule: self != '/kvpush' && !self.startsWith('/kvpush/')
                                          message: /kvpush holds the weights and the connector, and a template cannot mount
                                            over them
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'vllm' || !has(self.image)
                                message: a template cannot change vllm's image
                                fieldPath: .image
                              - rule: self.name != 'vllm' || !has(self.command)
                                message: a template cannot change vllm's command
                                fieldPath: .command
                              - rule: self.name != 'vllm' || !has(self.args)
                                message: a template cannot change vllm's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          initContainers:
                            description: Init containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'kvpush-connector' || !has(self.image)
                                message: a template cannot change kvpush-connector's image
                                fieldPath: .image
                              - rule: self.name != 'kvpush-connector' || !has(self.command)
                                message: a template cannot change kvpush-connector's command
                                fieldPath: .command
                              - rule: self.name != 'kvpush-connector' || !has(self.args)
                                message: a template cannot change kvpush-connector's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          volumes:
                            description: Volumes of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations:
                                  - rule: '!self.startsWith(''kvpush-'')'
                                    message: volumes named kvpush-* are kvpush's own
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 64
                            type: array
                        type: object
                        description: Any field of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Merged into the pods of both roles. The engine's container is named vllm.
                  restartToken:
                    maxLength: 253
                    type: string
                    description: Any text, such as a date. Changing it rolls every engine, and gives them the running operator's
                      connector.
                required:
                - image
                type: object
                description: The vLLM engines of both roles.
              prefill:
                properties:
                  replicas:
                    maximum: 256
                    minimum: 0
                    type: integer
                    description: How many engines. Unset means 1; with 0, the other role serves alone. With autoscaling, only
                      to begin with.
                  autoscaling:
                    properties:
                      minReplicas:
                        default: 1
                        description: The fewest engines while the model is awake. 0 needs autoscaling.idleSecondsToZero, and
                          then acts as 1.
                        maximum: 256
                        minimum: 0
                        type: integer
                      maxReplicas:
                        description: The most engines.
                        maximum: 256
                        minimum: 1
                        type: integer
                    required:
                    - maxReplicas
                    type: object
                    description: Lets kvpush set the count from the load.
                    x-kubernetes-validations:
                    - rule: self.minReplicas <= self.maxReplicas
                      message: minReplicas cannot be above maxReplicas
                      fieldPath: .minReplicas
                  parallelism:
                    properties:
                      tensor:
                        default: 1
                        description: GPUs that share each layer. An engine has tensor x pipeline x data GPUs, on as few nodes
                          as hold them.
                        maximum: 64
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages, each with some of the layers. Only prefill may have more than one.
                        maximum: 16
                        minimum: 1
                        type: integer
                      data:
                        default: 1
                        description: Endpoints in each engine, each with its own requests and cache. Only for mixture-of-experts
                          models.
                        maximum: 128
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Give each GPU some whole experts, in place of a slice of every expert.
                        type: boolean
                    type: object
                    description: How one engine spreads over GPUs.
                    default:
                      tensor: 1
                      pipeline: 1
                      data: 1
                      expert: false
                  hardware:
                    properties:
                      profile:
                        enum:
                        - p5en
                        - p5
                        - p5e
                        - p6-b200
                        - p6-b300
                        - gpu
                        - cpu
                        type: string
                        description: The kind of node for this role. The default is hardware.profile.
                      gpusPerNode:
                        default: 8
                        description: The most GPUs that one pod may take. An engine that needs more has several pods.
                        maximum: 8
                        minimum: 1
                        type: integer
                    type: object
                    description: The nodes that this role runs on.
                    default:
                      gpusPerNode: 8
                  kvOffload:
                    properties:
                      cpu:
                        maxLength: 32
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                        description: Memory in each pod for KV that no longer fits on the GPUs, such as 64Gi. It is added
                          to the pod's request.
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - rule: '[quantity(string(self))].all(q, !q.isLessThan(quantity(''1Mi'')) && q.isLessThan(quantity(''1Pi'')))'
                          message: 'give an amount of memory, such as 64Gi: at least 1Mi, and less than 1Pi'
                    type: object
                    description: A second, larger tier for the prefix cache.
                  args:
                    description: Flags for `vllm serve` in this role only, after engine.args.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - rule: '!self.matches(''^ *-[^= ]* |^--$'')'
                        message: 'each item is one flag or one value: write --flag=value, or --flag and the value as two items'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --tensor-parallel-size -tp''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets --tensor-parallel-size: use parallelism.tensor'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --model --revision --served-model-name''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets this flag: use model.uri, model.revision or model.servedNames'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --kv-transfer-config --kv-offloading-size''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets the KV connector, which this flag would replace: use kvTransfer or kvOffload'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --shutdown-timeout''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets --shutdown-timeout: use drainTimeoutSeconds'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --host --port --uds --grpc --headless --api-server-count -asc --api-key
                          --ssl-keyfile --ssl-certfile''.indexOf('' '' + name) < 0))'
                        message: 'engines serve plain HTTP to the router, from one process, at an address that kvpush sets:
                          remove the flag, and see router.service and router.apiKeySecretRef'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --config''.indexOf('' '' + name) < 0))'
                        message: 'a --config file could hold flags that kvpush sets: give each flag in args'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --data-parallel-size --data-parallel-size-local --data-parallel-rank --data-parallel-start-rank
                          --data-parallel-external-lb --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb --pipeline-parallel-size
                          --nnodes --node-rank -dp -dpl -dpn -dpr -dpe -dph -dpm -pp -n -r''.indexOf('' '' + name) < 0))'
                        message: 'kvpush lays engines out over GPUs and nodes: use parallelism.data, .pipeline and .tensor'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --decode-context-parallel-size --prefill-context-parallel-size -dcp -pcp''.indexOf(''
                          '' + name) < 0))'
                        message: context parallelism is not supported
                    maxItems: 128
                    type: array
                    x-kubernetes-validations:
                    - rule: size(self) == 0 || !(self[0] in ['vllm', 'serve', 'python', 'python3'])
                      message: 'give only flags: kvpush supplies `vllm serve`, and the model comes from model.uri'
                  env:
                    description: Environment variables for this role only.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          type: string
                          x-kubernetes-validations:
                          - rule: '!(self in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT", "KVPUSH_ENGINE_NAME",
                              "KVPUSH_POD_UID", "KVPUSH_PAIRING_KEY", "KVPUSH_TOPOLOGY_FILE", "KVPUSH_EFAS", "KVPUSH_CACHE",
                              "KVPUSH_MODEL_COMMIT", "KVPUSH_SHAPE", "KVPUSH_FIRST_POD_HOST", "KVPUSH_PEERS", "KVPUSH_ADAPTERS_FILE",
                              "KVPUSH_ADAPTERS_FOLDER", "KVPUSH_PREFLIGHT", "KVPUSH_INTERNAL_KEY_FILE"])'
                            message: kvpush sets this variable
                          - rule: '!(self in ["VLLM_API_KEY"])'
                            message: 'a key on the engines would lock the router out: use router.apiKeySecretRef'
                          - rule: '!(self in ["VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"])'
                            message: 'kvpush numbers the data-parallel ranks: use parallelism.data'
                          - rule: '!(self in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"])'
                            message: libfabric aborts when this variable is set
                          - rule: '!(self in ["VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "FI_PROVIDER"])'
                            message: 'prefill and decode must agree on this variable: move it to engine.env'
                        value:
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: Where its value comes from, as in a container's env.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: set value or valueFrom, not both
                      - rule: self.name != 'VLLM_USE_RUST_FRONTEND' || (has(self.value) && self.value == '0')
                        message: 'vLLM''s Rust front end cannot load the routes that kvpush adds to an engine: remove VLLM_USE_RUST_FRONTEND'
                        fieldPath: .name
                    maxItems: 128
                    type: array
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: Replace the profile's requests, name by name.
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: Replace the profile's limits, name by name.
                        type: object
                    type: object
                    description: Each pod's resources, where they should differ from the profile's.
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            description: Labels for the pods.
                            maxProperties: 128
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            description: Annotations for the pods.
                            maxProperties: 128
                            type: object
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        properties:
                          containers:
                            description: Changes to kvpush's container, and containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                        x-kubernetes-validations:
                                        - rule: '!(self in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT",
                                            "KVPUSH_ENGINE_NAME", "KVPUSH_POD_UID", "KVPUSH_PAIRING_KEY", "KVPUSH_TOPOLOGY_FILE",
                                            "KVPUSH_EFAS", "KVPUSH_CACHE", "KVPUSH_MODEL_COMMIT", "KVPUSH_SHAPE", "KVPUSH_FIRST_POD_HOST",
                                            "KVPUSH_PEERS", "KVPUSH_ADAPTERS_FILE", "KVPUSH_ADAPTERS_FOLDER", "KVPUSH_PREFLIGHT",
                                            "KVPUSH_INTERNAL_KEY_FILE"])'
                                          message: kvpush sets this variable
                                        - rule: '!(self in ["VLLM_API_KEY"])'
                                          message: 'a key on the engines would lock the router out: use router.apiKeySecretRef'
                                        - rule: '!(self in ["VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"])'
                                          message: 'kvpush numbers the data-parallel ranks: use parallelism.data'
                                        - rule: '!(self in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"])'
                                          message: libfabric aborts when this variable is set
                                        - rule: '!(self in ["VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "FI_PROVIDER"])'
                                          message: 'prefill and decode must agree on this variable: move it to engine.env'
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                        x-kubernetes-validations:
                                        - rule: self != '/kvpush' && !self.startsWith('/kvpush/')
                                          message: /kvpush holds the weights and the connector, and a template cannot mount
                                            over them
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'vllm' || !has(self.image)
                                message: a template cannot change vllm's image
                                fieldPath: .image
                              - rule: self.name != 'vllm' || !has(self.command)
                                message: a template cannot change vllm's command
                                fieldPath: .command
                              - rule: self.name != 'vllm' || !has(self.args)
                                message: a template cannot change vllm's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          initContainers:
                            description: Init containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'kvpush-connector' || !has(self.image)
                                message: a template cannot change kvpush-connector's image
                                fieldPath: .image
                              - rule: self.name != 'kvpush-connector' || !has(self.command)
                                message: a template cannot change kvpush-connector's command
                                fieldPath: .command
                              - rule: self.name != 'kvpush-connector' || !has(self.args)
                                message: a template cannot change kvpush-connector's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          volumes:
                            description: Volumes of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations:
                                  - rule: '!self.startsWith(''kvpush-'')'
                                    message: volumes named kvpush-* are kvpush's own
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 64
                            type: array
                        type: object
                        description: Any field of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Merged into this role's pods, after engine.podTemplate.
                  drainTimeoutSeconds:
                    default: 120
                    description: How long a stopping engine may take to finish its requests.
                    maximum: 86400
                    minimum: 0
                    type: integer
                type: object
                description: The engines that read prompts and push their KV cache.
                default:
                  parallelism:
                    tensor: 1
                    pipeline: 1
                    data: 1
                    expert: false
                  hardware:
                    gpusPerNode: 8
                  drainTimeoutSeconds: 120
                x-kubernetes-validations:
                - rule: (self.parallelism.tensor * self.parallelism.pipeline) > self.hardware.gpusPerNode || self.parallelism.data
                    % ((self.parallelism.data + (self.hardware.gpusPerNode / (self.parallelism.tensor * self.parallelism.pipeline))
                    - 1) / (self.hardware.gpusPerNode / (self.parallelism.tensor * self.parallelism.pipeline))) == 0
                  message: 'data must divide evenly among the nodes that the engine needs: on nodes of 8 GPUs, with tensor
                    1, use up to 8 or a multiple of 8'
                  fieldPath: .parallelism.data
                - rule: (self.parallelism.tensor * self.parallelism.pipeline) % (((self.parallelism.tensor * self.parallelism.pipeline)
                    + self.hardware.gpusPerNode - 1) / self.hardware.gpusPerNode) == 0
                  message: 'tensor times pipeline must divide evenly among its nodes: use a multiple of hardware.gpusPerNode'
                  fieldPath: .parallelism.tensor
                - rule: self.parallelism.tensor > self.hardware.gpusPerNode || (self.parallelism.tensor * self.parallelism.pipeline)
                    % (((self.parallelism.tensor * self.parallelism.pipeline) + self.hardware.gpusPerNode - 1) / self.hardware.gpusPerNode)
                    != 0 || ((self.parallelism.tensor * self.parallelism.pipeline) / (((self.parallelism.tensor * self.parallelism.pipeline)
                    + self.hardware.gpusPerNode - 1) / self.hardware.gpusPerNode)) % self.parallelism.tensor == 0
                  message: 'a stage would be cut between two nodes: change pipeline, or set hardware.gpusPerNode to the tensor
                    size'
                  fieldPath: .parallelism.pipeline
                - rule: (self.parallelism.tensor * self.parallelism.pipeline) * self.parallelism.data <= 512
                  message: an engine may have at most 512 GPUs, which is tensor times pipeline times data
                  fieldPath: .parallelism
                - rule: '!has(self.replicas) || self.replicas * self.parallelism.data <= 512'
                  message: a role may have at most 512 endpoints, which is replicas times parallelism.data
                  fieldPath: .replicas
              decode:
                properties:
                  replicas:
                    maximum: 256
                    minimum: 0
                    type: integer
                    description: How many engines. Unset means 1; with 0, the other role serves alone. With autoscaling, only
                      to begin with.
                  autoscaling:
                    properties:
                      minReplicas:
                        default: 1
                        description: The fewest engines while the model is awake. 0 needs autoscaling.idleSecondsToZero, and
                          then acts as 1.
                        maximum: 256
                        minimum: 0
                        type: integer
                      maxReplicas:
                        description: The most engines.
                        maximum: 256
                        minimum: 1
                        type: integer
                    required:
                    - maxReplicas
                    type: object
                    description: Lets kvpush set the count from the load.
                    x-kubernetes-validations:
                    - rule: self.minReplicas <= self.maxReplicas
                      message: minReplicas cannot be above maxReplicas
                      fieldPath: .minReplicas
                  parallelism:
                    properties:
                      tensor:
                        default: 1
                        description: GPUs that share each layer. An engine has tensor x pipeline x data GPUs, on as few nodes
                          as hold them.
                        maximum: 64
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages, each with some of the layers. Only prefill may have more than one.
                        maximum: 16
                        minimum: 1
                        type: integer
                        x-kubernetes-validations:
                        - rule: self == 1
                          message: 'vLLM cannot receive KV into a pipeline: use parallelism.tensor, which may span nodes,
                            or parallelism.data'
                      data:
                        default: 1
                        description: Endpoints in each engine, each with its own requests and cache. Only for mixture-of-experts
                          models.
                        maximum: 128
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Give each GPU some whole experts, in place of a slice of every expert.
                        type: boolean
                    type: object
                    description: How one engine spreads over GPUs.
                    default:
                      tensor: 1
                      pipeline: 1
                      data: 1
                      expert: false
                  hardware:
                    properties:
                      profile:
                        enum:
                        - p5en
                        - p5
                        - p5e
                        - p6-b200
                        - p6-b300
                        - gpu
                        - cpu
                        type: string
                        description: The kind of node for this role. The default is hardware.profile.
                      gpusPerNode:
                        default: 8
                        description: The most GPUs that one pod may take. An engine that needs more has several pods.
                        maximum: 8
                        minimum: 1
                        type: integer
                    type: object
                    description: The nodes that this role runs on.
                    default:
                      gpusPerNode: 8
                  kvOffload:
                    properties:
                      cpu:
                        maxLength: 32
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                        description: Memory in each pod for KV that no longer fits on the GPUs, such as 64Gi. It is added
                          to the pod's request.
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - rule: '[quantity(string(self))].all(q, !q.isLessThan(quantity(''1Mi'')) && q.isLessThan(quantity(''1Pi'')))'
                          message: 'give an amount of memory, such as 64Gi: at least 1Mi, and less than 1Pi'
                    type: object
                    description: A second, larger tier for the prefix cache.
                  args:
                    description: Flags for `vllm serve` in this role only, after engine.args.
                    items:
                      maxLength: 4096
                      type: string
                      x-kubernetes-validations:
                      - rule: '!self.matches(''^ *-[^= ]* |^--$'')'
                        message: 'each item is one flag or one value: write --flag=value, or --flag and the value as two items'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --tensor-parallel-size -tp''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets --tensor-parallel-size: use parallelism.tensor'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --model --revision --served-model-name''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets this flag: use model.uri, model.revision or model.servedNames'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --kv-transfer-config --kv-offloading-size''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets the KV connector, which this flag would replace: use kvTransfer or kvOffload'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --shutdown-timeout''.indexOf('' '' + name) < 0))'
                        message: 'kvpush sets --shutdown-timeout: use drainTimeoutSeconds'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --host --port --uds --grpc --headless --api-server-count -asc --api-key
                          --ssl-keyfile --ssl-certfile''.indexOf('' '' + name) < 0))'
                        message: 'engines serve plain HTTP to the router, from one process, at an address that kvpush sets:
                          remove the flag, and see router.service and router.apiKeySecretRef'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --config''.indexOf('' '' + name) < 0))'
                        message: 'a --config file could hold flags that kvpush sets: give each flag in args'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --data-parallel-size --data-parallel-size-local --data-parallel-rank --data-parallel-start-rank
                          --data-parallel-external-lb --data-parallel-hybrid-lb --data-parallel-multi-port-external-lb --pipeline-parallel-size
                          --nnodes --node-rank -dp -dpl -dpn -dpr -dpe -dph -dpm -pp -n -r''.indexOf('' '' + name) < 0))'
                        message: 'kvpush lays engines out over GPUs and nodes: use parallelism.data, .pipeline and .tensor'
                      - rule: '!(![self.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'', ''-'')].all(name, name == ''''
                          || name == ''-dc'' || '' --decode-context-parallel-size --prefill-context-parallel-size -dcp -pcp''.indexOf(''
                          '' + name) < 0))'
                        message: context parallelism is not supported
                    maxItems: 128
                    type: array
                    x-kubernetes-validations:
                    - rule: size(self) == 0 || !(self[0] in ['vllm', 'serve', 'python', 'python3'])
                      message: 'give only flags: kvpush supplies `vllm serve`, and the model comes from model.uri'
                  env:
                    description: Environment variables for this role only.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          type: string
                          x-kubernetes-validations:
                          - rule: '!(self in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT", "KVPUSH_ENGINE_NAME",
                              "KVPUSH_POD_UID", "KVPUSH_PAIRING_KEY", "KVPUSH_TOPOLOGY_FILE", "KVPUSH_EFAS", "KVPUSH_CACHE",
                              "KVPUSH_MODEL_COMMIT", "KVPUSH_SHAPE", "KVPUSH_FIRST_POD_HOST", "KVPUSH_PEERS", "KVPUSH_ADAPTERS_FILE",
                              "KVPUSH_ADAPTERS_FOLDER", "KVPUSH_PREFLIGHT", "KVPUSH_INTERNAL_KEY_FILE"])'
                            message: kvpush sets this variable
                          - rule: '!(self in ["VLLM_API_KEY"])'
                            message: 'a key on the engines would lock the router out: use router.apiKeySecretRef'
                          - rule: '!(self in ["VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"])'
                            message: 'kvpush numbers the data-parallel ranks: use parallelism.data'
                          - rule: '!(self in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"])'
                            message: libfabric aborts when this variable is set
                          - rule: '!(self in ["VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "FI_PROVIDER"])'
                            message: 'prefill and decode must agree on this variable: move it to engine.env'
                        value:
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: Where its value comes from, as in a container's env.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - rule: '!(has(self.value) && has(self.valueFrom))'
                        message: set value or valueFrom, not both
                      - rule: self.name != 'VLLM_USE_RUST_FRONTEND' || (has(self.value) && self.value == '0')
                        message: 'vLLM''s Rust front end cannot load the routes that kvpush adds to an engine: remove VLLM_USE_RUST_FRONTEND'
                        fieldPath: .name
                    maxItems: 128
                    type: array
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          maxLength: 32
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: Replace the profile's requests, name by name.
                        type: object
                      limits:
                        additionalProperties:
                          maxLength: 32
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                        description: Replace the profile's limits, name by name.
                        type: object
                    type: object
                    description: Each pod's resources, where they should differ from the profile's.
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            description: Labels for the pods.
                            maxProperties: 128
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            description: Annotations for the pods.
                            maxProperties: 128
                            type: object
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        properties:
                          containers:
                            description: Changes to kvpush's container, and containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                        x-kubernetes-validations:
                                        - rule: '!(self in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT",
                                            "KVPUSH_ENGINE_NAME", "KVPUSH_POD_UID", "KVPUSH_PAIRING_KEY", "KVPUSH_TOPOLOGY_FILE",
                                            "KVPUSH_EFAS", "KVPUSH_CACHE", "KVPUSH_MODEL_COMMIT", "KVPUSH_SHAPE", "KVPUSH_FIRST_POD_HOST",
                                            "KVPUSH_PEERS", "KVPUSH_ADAPTERS_FILE", "KVPUSH_ADAPTERS_FOLDER", "KVPUSH_PREFLIGHT",
                                            "KVPUSH_INTERNAL_KEY_FILE"])'
                                          message: kvpush sets this variable
                                        - rule: '!(self in ["VLLM_API_KEY"])'
                                          message: 'a key on the engines would lock the router out: use router.apiKeySecretRef'
                                        - rule: '!(self in ["VLLM_DP_SIZE", "VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"])'
                                          message: 'kvpush numbers the data-parallel ranks: use parallelism.data'
                                        - rule: '!(self in ["FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"])'
                                          message: libfabric aborts when this variable is set
                                        - rule: '!(self in ["VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "FI_PROVIDER"])'
                                          message: 'prefill and decode must agree on this variable: move it to engine.env'
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                        x-kubernetes-validations:
                                        - rule: self != '/kvpush' && !self.startsWith('/kvpush/')
                                          message: /kvpush holds the weights and the connector, and a template cannot mount
                                            over them
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'vllm' || !has(self.image)
                                message: a template cannot change vllm's image
                                fieldPath: .image
                              - rule: self.name != 'vllm' || !has(self.command)
                                message: a template cannot change vllm's command
                                fieldPath: .command
                              - rule: self.name != 'vllm' || !has(self.args)
                                message: a template cannot change vllm's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          initContainers:
                            description: Init containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'kvpush-connector' || !has(self.image)
                                message: a template cannot change kvpush-connector's image
                                fieldPath: .image
                              - rule: self.name != 'kvpush-connector' || !has(self.command)
                                message: a template cannot change kvpush-connector's command
                                fieldPath: .command
                              - rule: self.name != 'kvpush-connector' || !has(self.args)
                                message: a template cannot change kvpush-connector's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          volumes:
                            description: Volumes of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations:
                                  - rule: '!self.startsWith(''kvpush-'')'
                                    message: volumes named kvpush-* are kvpush's own
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 64
                            type: array
                        type: object
                        description: Any field of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Merged into this role's pods, after engine.podTemplate.
                  drainTimeoutSeconds:
                    default: 120
                    description: How long a stopping engine may take to finish its requests.
                    maximum: 86400
                    minimum: 0
                    type: integer
                type: object
                description: The engines that receive the KV cache and write the answers.
                default:
                  parallelism:
                    tensor: 1
                    pipeline: 1
                    data: 1
                    expert: false
                  hardware:
                    gpusPerNode: 8
                  drainTimeoutSeconds: 120
                x-kubernetes-validations:
                - rule: (self.parallelism.tensor * self.parallelism.pipeline) > self.hardware.gpusPerNode || self.parallelism.data
                    % ((self.parallelism.data + (self.hardware.gpusPerNode / (self.parallelism.tensor * self.parallelism.pipeline))
                    - 1) / (self.hardware.gpusPerNode / (self.parallelism.tensor * self.parallelism.pipeline))) == 0
                  message: 'data must divide evenly among the nodes that the engine needs: on nodes of 8 GPUs, with tensor
                    1, use up to 8 or a multiple of 8'
                  fieldPath: .parallelism.data
                - rule: (self.parallelism.tensor * self.parallelism.pipeline) % (((self.parallelism.tensor * self.parallelism.pipeline)
                    + self.hardware.gpusPerNode - 1) / self.hardware.gpusPerNode) == 0
                  message: 'tensor times pipeline must divide evenly among its nodes: use a multiple of hardware.gpusPerNode'
                  fieldPath: .parallelism.tensor
                - rule: self.parallelism.tensor > self.hardware.gpusPerNode || (self.parallelism.tensor * self.parallelism.pipeline)
                    % (((self.parallelism.tensor * self.parallelism.pipeline) + self.hardware.gpusPerNode - 1) / self.hardware.gpusPerNode)
                    != 0 || ((self.parallelism.tensor * self.parallelism.pipeline) / (((self.parallelism.tensor * self.parallelism.pipeline)
                    + self.hardware.gpusPerNode - 1) / self.hardware.gpusPerNode)) % self.parallelism.tensor == 0
                  message: 'a stage would be cut between two nodes: change pipeline, or set hardware.gpusPerNode to the tensor
                    size'
                  fieldPath: .parallelism.pipeline
                - rule: (self.parallelism.tensor * self.parallelism.pipeline) * self.parallelism.data <= 512
                  message: an engine may have at most 512 GPUs, which is tensor times pipeline times data
                  fieldPath: .parallelism
                - rule: '!has(self.replicas) || self.replicas * self.parallelism.data <= 512'
                  message: a role may have at most 512 endpoints, which is replicas times parallelism.data
                  fieldPath: .replicas
              hardware:
                properties:
                  profile:
                    enum:
                    - p5en
                    - p5
                    - p5e
                    - p6-b200
                    - p6-b300
                    - gpu
                    - cpu
                    type: string
                    default: p5en
                    description: The kind of node. It sets node selection, EFAs, CPU and memory for each GPU, and the transfer
                      backend.
                type: object
                description: The nodes that engines run on.
                default:
                  profile: p5en
              placement:
                properties:
                  zone:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                    description: The zone's name, such as us-west-2a.
                  zoneID:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                    description: The zone's ID, such as usw2-az1, which is the same in every AWS account.
                type: object
                description: The one zone that all engines run in. The default is wherever they first serve.
                x-kubernetes-validations:
                - rule: '!(has(self.zone) && has(self.zoneID))'
                  message: set zone or zoneID, not both
              kvTransfer:
                properties:
                  connector:
                    enum:
                    - KVPush
                    - NixlPush
                    - NixlPull
                    type: string
                    default: KVPush
                    description: KVPush, or a stock one of vLLM's, for comparison or an unqualified vLLM. Those cannot split
                      a sliding window.
                  backend:
                    enum:
                    - LIBFABRIC
                    - UCX
                    type: string
                    description: NIXL's backend. The default comes from the hardware profile.
                  pushWhilePrefilling:
                    default: true
                    description: With KVPush, write each chunk's KV while the next is computed. If false, write it all when
                      prefill has ended.
                    type: boolean
                  extraConfig:
                    properties:
                      backends:
                        items:
                          type: string
                        type: array
                        description: 'Refused: use kvTransfer.backend.'
                        x-kubernetes-validations:
                        - rule: 'false'
                          message: 'kvpush sets this: use kvTransfer.backend'
                      bidirectional_kv_xfer:
                        type: boolean
                        description: 'Refused if true: KV travels only from prefill to decode.'
                        x-kubernetes-validations:
                        - rule: '!self'
                          message: bidirectional transfer is not supported
                    type: object
                    description: 'More settings for the connector: vLLM''s kv_connector_extra_config.'
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: How the KV cache travels.
                default:
                  connector: KVPush
                  pushWhilePrefilling: true
              pairing:
                properties:
                  policy:
                    enum:
                    - Latency
                    - Topology
                    - Uniform
                    type: string
                    default: Latency
                    description: 'What a pair costs: its measured push Latency, its distance in the network''s Topology, or
                      a Uniform amount.'
                  probesPerMinute:
                    default: 60
                    description: Each router's budget for re-measuring idle, avoided and failed pairs. 0 also turns warming
                      off.
                    maximum: 6000
                    minimum: 0
                    type: integer
                type: object
                description: How prefill engines are paired with decode engines.
                default:
                  policy: Latency
                  probesPerMinute: 60
              router:
                properties:
                  replicas:
                    default: 2
                    description: How many router pods.
                    maximum: 64
                    minimum: 0
                    type: integer
                  service:
                    properties:
                      type:
                        default: ClusterIP
                        description: The Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                      port:
                        default: 8000
                        description: The port that clients use.
                        maximum: 65535
                        minimum: 1
                        type: integer
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels for the Service.
                        maxProperties: 128
                        type: object
                      annotations:
                        additionalProperties:
                          type: string
                        description: 'Annotations for the Service: for example, a load balancer''s settings.'
                        maxProperties: 128
                        type: object
                      loadBalancerClass:
                        maxLength: 317
                        type: string
                        description: The load balancer's implementation, with type LoadBalancer.
                    type: object
                    description: The Service in front of the routers. It has the resource's name.
                    default:
                      type: ClusterIP
                      port: 8000
                    x-kubernetes-validations:
                    - rule: '!has(self.loadBalancerClass) || self.type == ''LoadBalancer'''
                      message: loadBalancerClass needs type LoadBalancer
                  apiKeySecretRef:
                    properties:
                      name:
                        description: A Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      key:
                        description: The key within that Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: Keys, one a line, of which clients must present one on every route that engines serve. It
                      is read live.
                  tenantKeysSecretRef:
                    properties:
                      name:
                        description: A Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                    description: Each entry of this Secret is a tenant, and holds its keys, one a line. Tenants share the
                      engines fairly.
                  tenants:
                    description: The tenants' weights and quotas. One that is not listed has the weight 1, and no quota.
                    items:
                      properties:
                        name:
                          description: Its entry in the Secret. The keys of apiKeySecretRef belong to the tenant named default.
                          maxLength: 253
                          pattern: ^[-_a-zA-Z0-9][-._a-zA-Z0-9]*$
                          type: string
                        weight:
                          default: 1
                          description: Its share of the tokens, beside the others' weights, while several tenants want more
                            than there is.
                          maximum: 10000
                          minimum: 1
                          type: integer
                        tokensPerMinute:
                          maximum: 2000000000
                          minimum: 1
                          type: integer
                          description: Its tokens of prompts and answers a minute, over all routers. More get 429. An overrun
                            is paid back later.
                        maxConcurrentRequests:
                          maximum: 1000000
                          minimum: 1
                          type: integer
                          description: The most requests that it may have open at once, over all routers, queued ones included.
                            More get 429.
                      required:
                      - name
                      type: object
                    maxItems: 256
                    type: array
                    x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, b.name == a.name))
                      message: a tenant is listed twice
                  isolateTenantCaches:
                    default: true
                    description: Keeps tenants out of each other's prefix cache, so that response times show none what another
                      has sent.
                    type: boolean
                  tlsSecretRef:
                    properties:
                      name:
                        description: A Secret in the resource's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - name
                    type: object
                    description: A Secret with tls.crt and tls.key. The Service's port then serves HTTPS. It is read live.
                  cors:
                    properties:
                      allowedOrigins:
                        items:
                          maxLength: 300
                          pattern: ^(\*|[a-z][-+.a-z0-9]*://[-_.:a-z0-9\[\]]+)$
                          type: string
                        maxItems: 64
                        type: array
                        description: Origins such as https://chat.example.com, or * for all. Unset, they are the engines'
                          --allowed-origins.
                    type: object
                    description: Which web pages may call the API from a browser.
                  fallbackPolicy:
                    default: Local
                    description: 'What happens when no pair can serve a request: Local serves it on one engine, and Fail answers
                      503.'
                    enum:
                    - Local
                    - Fail
                    type: string
                  roles:
                    default: Flexible
                    description: Flexible lets any engine take any part of a request. Fixed keeps prompts on prefill and answers
                      on decode.
                    enum:
                    - Flexible
                    - Fixed
                    type: string
                  minRemotePrefillTokens:
                    minimum: 0
                    type: integer
                    description: If set, a request with fewer uncached tokens is not split. Without objectives, any other
                      is.
                  maxQueuedRequests:
                    default: 4096
                    description: How many requests may wait in each router for room on an engine. More get 429.
                    maximum: 100000
                    minimum: 0
                    type: integer
                  queueTimeoutSeconds:
                    default: 120
                    description: How long a request may wait for room before it gets 429, or for sleeping engines before it
                      gets 503.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  resumeStreams:
                    default: true
                    description: A stream goes on elsewhere when its engine is lost. If false, it ends with an error event.
                    type: boolean
                  drainTimeoutSeconds:
                    default: 1800
                    description: How long a stopping router may take to finish its requests. It exits sooner, once it is idle.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  logLevel:
                    default: info
                    description: At info there is a line for each request, and warning turns those off. No level logs a prompt
                      or a key.
                    enum:
                    - debug
                    - info
                    - warning
                    - error
                    type: string
                  podTemplate:
                    properties:
                      metadata:
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            description: Labels for the pods.
                            maxProperties: 128
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            description: Annotations for the pods.
                            maxProperties: 128
                            type: object
                        type: object
                        description: The pods' labels and annotations.
                      spec:
                        properties:
                          containers:
                            description: Changes to kvpush's container, and containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              x-kubernetes-validations:
                              - rule: self.name != 'router' || !has(self.image)
                                message: a template cannot change router's image
                                fieldPath: .image
                              - rule: self.name != 'router' || !has(self.command)
                                message: a template cannot change router's command
                                fieldPath: .command
                              - rule: self.name != 'router' || !has(self.args)
                                message: a template cannot change router's args
                                fieldPath: .args
                            maxItems: 16
                            type: array
                          initContainers:
                            description: Init containers of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                                image:
                                  type: string
                                  description: For a container of your own.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: For a container of your own.
                                env:
                                  description: Environment variables.
                                  items:
                                    properties:
                                      name:
                                        description: Its name, by which it is merged.
                                        maxLength: 253
                                        type: string
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 128
                                  type: array
                                volumeMounts:
                                  description: Mounts, anywhere but under /kvpush.
                                  items:
                                    properties:
                                      mountPath:
                                        description: Where it is mounted.
                                        maxLength: 1024
                                        type: string
                                    required:
                                    - mountPath
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                  maxItems: 64
                                  type: array
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 16
                            type: array
                          volumes:
                            description: Volumes of your own.
                            items:
                              properties:
                                name:
                                  description: Its name, by which it is merged.
                                  maxLength: 253
                                  type: string
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 64
                            type: array
                        type: object
                        description: Any field of a pod's spec.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: Merged into the router's pods. Its container is named router.
                type: object
                description: The OpenAI-compatible front door.
                default:
                  replicas: 2
                  service:
                    type: ClusterIP
                    port: 8000
                  isolateTenantCaches: true
                  fallbackPolicy: Local
                  roles: Flexible
                  maxQueuedRequests: 4096
                  queueTimeoutSeconds: 120
                  resumeStreams: true
                  drainTimeoutSeconds: 1800
                  logLevel: info
                x-kubernetes-validations:
                - rule: has(self.tenantKeysSecretRef) || !has(self.tenants) || size(self.tenants) == 0
                  message: tenants need tenantKeysSecretRef, which says whose each request is
              objectives:
                properties:
                  timeToFirstTokenMilliseconds:
                    maximum: 3600000
                    minimum: 1
                    type: integer
                    description: The longest that a request should wait for its first token.
                  timePerOutputTokenMilliseconds:
                    maximum: 60000
                    minimum: 1
                    type: integer
                    description: The longest that an answer's further tokens should take, on average.
                type: object
                description: With either set, routers serve as many requests on time as they can, and put first those that
                  can be.
              autoscaling:
                properties:
                  maxGPUs:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: The autoscaler keeps both roles' engines within this many GPUs, and moves GPUs to the role
                      that needs them.
                  idleSecondsToZero:
                    maximum: 604800
                    minimum: 1
                    type: integer
                    description: After this long with no request, every engine stops. The next request starts them, and waits
                      in the queue.
                type: object
                description: A budget that the autoscaled roles share, and scaling to zero.
              rollout:
                properties:
                  maxSurge:
                    minimum: 0
                    maxLength: 4
                    pattern: ^(100|[1-9]?[0-9])%$
                    default: 0
                    description: 'Engines above the desired count during a rollout, for each role: a number, or a percentage
                      rounded up.'
                    x-kubernetes-int-or-string: true
                  maxUnavailable:
                    minimum: 0
                    maxLength: 4
                    pattern: ^(100|[1-9]?[0-9])%$
                    default: 1
                    description: 'Engines that a rollout may take out of service, for each role: a number, or a percentage
                      rounded down.'
                    x-kubernetes-int-or-string: true
                  canary:
                    properties:
                      percent:
                        default: 10
                        description: The share of new sessions that the new revision gets. It has that share of the engines,
                          rounded up.
                        maximum: 99
                        minimum: 1
                        type: integer
                      seconds:
                        default: 600
                        description: The least time for which it is compared. It goes on until there have been enough requests
                          to tell.
                        maximum: 604800
                        minimum: 1
                        type: integer
                    type: object
                    description: Compares a new revision with the old on users' requests, by errors, crashes, TTFT and TPOT.
                  paused:
                    default: false
                    description: No further engine is replaced, and a canary keeps its share. A revision that fails is still
                      taken back.
                    type: boolean
                  skipChecks:
                    description: Checks that a new revision need not pass. Name one that refuses a revision which you know
                      to be good.
                    items:
                      enum:
                      - Preflight
                      - Answers
                      - Handoff
                      - Crashes
                      type: string
                    maxItems: 4
                    type: array
                type: object
                description: How engines are replaced after an edit.
                default:
                  maxSurge: 0
                  maxUnavailable: 1
                  paused: false
                x-kubernetes-validations:
                - rule: '!(string(self.maxSurge) in [''0'', ''0%''] && string(self.maxUnavailable) in [''0'', ''0%''])'
                  message: 'maxSurge and maxUnavailable cannot both be 0: no rollout could move'
              recovery:
                properties:
                  lostNodeSeconds:
                    default: 60
                    description: An engine on an unreachable node is replaced once no router has reached it for this long.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  stuckPodSeconds:
                    default: 600
                    description: How long a pod may be unable to start before a node drain stops waiting for it, and the resource
                      is Stalled.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  quarantineSeconds:
                    default: 300
                    description: An engine that has held a tenth of its cache for a silent peer for this long is drained and
                      restarted.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                description: How long kvpush waits before it acts on a fault.
                default:
                  lostNodeSeconds: 60
                  stuckPodSeconds: 600
                  quarantineSeconds: 300
              networkPolicy:
                properties:
                  enabled:
                    default: true
                    description: Whether engines accept connections only from kvpush's own pods and metricsFrom.
                    type: boolean
                  metricsFrom:
                    description: NetworkPolicy peers that may scrape the engines. They can read only /metrics and /health.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 16
                    type: array
                type: object
                description: Who may reach the engines.
                default:
                  enabled: true
              suspend:
                default: false
                description: Drains every engine and frees its GPUs, keeping the counts. The router answers 503.
                type: boolean
            required:
            - model
            - engine
            type: object
            description: What to serve, and on which hardware.
            x-kubernetes-validations:
            - rule: self.prefill.parallelism.tensor % self.decode.parallelism.tensor == 0 || self.decode.parallelism.tensor
                % self.prefill.parallelism.tensor == 0
              message: 'prefill''s and decode''s parallelism.tensor cannot be paired: one must be a multiple of the other'
              fieldPath: .decode.parallelism.tensor
            - rule: '!has(self.model.adapters) || size(self.model.adapters) == 0 || (has(self.engine.args) && self.engine.args.exists(a,
                a == ''--enable-lora'' || a == ''--enable_lora''))'
              message: adapters need --enable-lora in engine.args. Adding it restarts the engines, and no later adapter does
              fieldPath: .model.adapters
            - rule: (self.prefill.parallelism.data == 1 && (self.prefill.parallelism.tensor * self.prefill.parallelism.pipeline)
                <= self.prefill.hardware.gpusPerNode) || !((has(self.engine.args) && self.engine.args.exists(a, a == 'ray'
                || a.endsWith('backend=ray'))) || (has(self.prefill.args) && self.prefill.args.exists(a, a == 'ray' || a.endsWith('backend=ray'))))
              message: 'kvpush starts the ranks of such an engine itself: remove the flag that chooses Ray'
              fieldPath: .prefill.parallelism
            - rule: (self.decode.parallelism.data == 1 && (self.decode.parallelism.tensor * self.decode.parallelism.pipeline)
                <= self.decode.hardware.gpusPerNode) || !((has(self.engine.args) && self.engine.args.exists(a, a == 'ray'
                || a.endsWith('backend=ray'))) || (has(self.decode.args) && self.decode.args.exists(a, a == 'ray' || a.endsWith('backend=ray'))))
              message: 'kvpush starts the ranks of such an engine itself: remove the flag that chooses Ray'
              fieldPath: .decode.parallelism
            - rule: has(self.kvTransfer.backend) || (self.prefill.hardware.?profile.orValue(self.hardware.profile) in ['gpu',
                'cpu']) == (self.decode.hardware.?profile.orValue(self.hardware.profile) in ['gpu', 'cpu'])
              message: 'prefill''s and decode''s hardware.profile have different backends, and KV needs one: set kvTransfer.backend'
              fieldPath: .kvTransfer.backend
            - rule: '!has(self.prefill.autoscaling) || self.prefill.autoscaling.minReplicas > 0 || (has(self.autoscaling)
                && has(self.autoscaling.idleSecondsToZero))'
              message: 'the roles go to zero only together: set autoscaling.idleSecondsToZero, or make this at least 1'
              fieldPath: .prefill.autoscaling.minReplicas
            - rule: '!has(self.prefill.autoscaling) || self.kvTransfer.connector == ''KVPush'''
              message: 'only the KVPush connector reports the load that the autoscaler needs: use that, or an HPA'
              fieldPath: .prefill.autoscaling
            - rule: '!has(self.decode.autoscaling) || self.decode.autoscaling.minReplicas > 0 || (has(self.autoscaling) &&
                has(self.autoscaling.idleSecondsToZero))'
              message: 'the roles go to zero only together: set autoscaling.idleSecondsToZero, or make this at least 1'
              fieldPath: .decode.autoscaling.minReplicas
            - rule: '!has(self.decode.autoscaling) || self.kvTransfer.connector == ''KVPush'''
              message: 'only the KVPush connector reports the load that the autoscaler needs: use that, or an HPA'
              fieldPath: .decode.autoscaling
            - rule: '!(has(self.autoscaling) && has(self.autoscaling.maxGPUs)) || has(self.prefill.autoscaling) || has(self.decode.autoscaling)'
              message: 'only the autoscaler keeps to this budget: set prefill.autoscaling, decode.autoscaling or both'
              fieldPath: .autoscaling.maxGPUs
            - rule: '!(has(self.autoscaling) && has(self.autoscaling.maxGPUs)) || (has(self.prefill.autoscaling) ? (self.prefill.autoscaling.minReplicas
                > 0 ? self.prefill.autoscaling.minReplicas : 1) : (has(self.prefill.replicas) ? self.prefill.replicas : 1))
                * self.prefill.parallelism.tensor * self.prefill.parallelism.pipeline * self.prefill.parallelism.data + (has(self.decode.autoscaling)
                ? (self.decode.autoscaling.minReplicas > 0 ? self.decode.autoscaling.minReplicas : 1) : (has(self.decode.replicas)
                ? self.decode.replicas : 1)) * self.decode.parallelism.tensor * self.decode.parallelism.pipeline * self.decode.parallelism.data
                <= self.autoscaling.maxGPUs'
              message: 'the roles'' fewest engines need more GPUs than this: raise it, or lower their minReplicas or replicas'
              fieldPath: .autoscaling.maxGPUs
            - rule: '(oldSelf.hasValue() && (has(self.engine.args) ? self.engine.args == oldSelf.value().engine.?args.orValue([])
                : !has(oldSelf.value().engine.args)) && (has(self.prefill.args) ? self.prefill.args == oldSelf.value().prefill.?args.orValue([])
                : !has(oldSelf.value().prefill.args)) && (has(self.decode.args) ? self.decode.args == oldSelf.value().decode.?args.orValue([])
                : !has(oldSelf.value().decode.args))) || (has(self.prefill.args) && self.prefill.args.exists(a, [a.replace(''_'',
                ''-'')].exists(name, name.startsWith(''--attention-c'') || name.startsWith(''-ac'')))) == (has(self.decode.args)
                && self.decode.args.exists(a, [a.replace(''_'', ''-'')].exists(name, name.startsWith(''--attention-c'') ||
                name.startsWith(''-ac''))))'
              message: 'prefill and decode must agree on --attention-config: move it to engine.args'
              fieldPath: .engine.args
              optionalOldSelf: true
            - rule: '(oldSelf.hasValue() && (has(self.engine.args) ? self.engine.args == oldSelf.value().engine.?args.orValue([])
                : !has(oldSelf.value().engine.args)) && (has(self.prefill.args) ? self.prefill.args == oldSelf.value().prefill.?args.orValue([])
                : !has(oldSelf.value().prefill.args)) && (has(self.decode.args) ? self.decode.args == oldSelf.value().decode.?args.orValue([])
                : !has(oldSelf.value().decode.args))) || (has(self.prefill.args) && self.prefill.args.exists(a, [a.replace(''_'',
                ''-'')].exists(name, name.startsWith(''--enable-a'') || name.startsWith(''--tool-c'') || name.startsWith(''--tool-p'')
                || name.startsWith(''--tool-st'') || name.startsWith(''--exc'')))) == (has(self.decode.args) && self.decode.args.exists(a,
                [a.replace(''_'', ''-'')].exists(name, name.startsWith(''--enable-a'') || name.startsWith(''--tool-c'') ||
                name.startsWith(''--tool-p'') || name.startsWith(''--tool-st'') || name.startsWith(''--exc''))))'
              message: 'prefill and decode must agree on --enable-auto-tool-choice, --tool-call-parser and the other tool-choice
                flags: move it to engine.args'
              fieldPath: .engine.args
              optionalOldSelf: true
            - rule: '(oldSelf.hasValue() && (has(self.engine.args) ? self.engine.args == oldSelf.value().engine.?args.orValue([])
                : !has(oldSelf.value().engine.args)) && (has(self.prefill.args) ? self.prefill.args == oldSelf.value().prefill.?args.orValue([])
                : !has(oldSelf.value().prefill.args)) && (has(self.decode.args) ? self.decode.args == oldSelf.value().decode.?args.orValue([])
                : !has(oldSelf.value().decode.args))) || (has(self.prefill.args) && self.prefill.args.exists(a, [a.replace(''_'',
                ''-'')].exists(name, name.startsWith(''--lim'') || name.startsWith(''--la'') || name.startsWith(''--me'')
                || name.startsWith(''--allowed-l'') || name.startsWith(''--allowed-med'') || name.startsWith(''--enable-mm'')
                || name.startsWith(''--in'') || name.startsWith(''--video-'')))) == (has(self.decode.args) && self.decode.args.exists(a,
                [a.replace(''_'', ''-'')].exists(name, name.startsWith(''--lim'') || name.startsWith(''--la'') || name.startsWith(''--me'')
                || name.startsWith(''--allowed-l'') || name.startsWith(''--allowed-med'') || name.startsWith(''--enable-mm'')
                || name.startsWith(''--in'') || name.startsWith(''--video-''))))'
              message: 'prefill and decode must agree on --limit-mm-per-prompt and the other flags for images, audio and video:
                move it to engine.args'
              fieldPath: .engine.args
              optionalOldSelf: true
            - rule: '(oldSelf.hasValue() && (has(self.engine.args) ? self.engine.args == oldSelf.value().engine.?args.orValue([])
                : !has(oldSelf.value().engine.args)) && (has(self.prefill.args) ? self.prefill.args == oldSelf.value().prefill.?args.orValue([])
                : !has(oldSelf.value().prefill.args)) && (has(self.decode.args) ? self.decode.args == oldSelf.value().decode.?args.orValue([])
                : !has(oldSelf.value().decode.args))) || (has(self.engine.args) && self.engine.args.exists(a, [a.replace(''_'',
                ''-'')].exists(name, name.startsWith(''--specu'') || name.startsWith(''--spec-'') || name.startsWith(''-sc''))))
                || ((has(self.prefill.args) && self.prefill.args.exists(a, [a.replace(''_'', ''-'')].exists(name, name.startsWith(''--specu'')
                || name.startsWith(''--spec-'') || name.startsWith(''-sc'')))) && !self.prefill.args.exists(a, a.contains(''ngram'')
                || a.contains(''suffix''))) == ((has(self.decode.args) && self.decode.args.exists(a, [a.replace(''_'', ''-'')].exists(name,
                name.startsWith(''--specu'') || name.startsWith(''--spec-'') || name.startsWith(''-sc'')))) && !self.decode.args.exists(a,
                a.contains(''ngram'') || a.contains(''suffix'')))'
              message: 'prefill and decode must run the same draft model, as with EAGLE and MTP: move --speculative-config
                to engine.args. Only n-gram and suffix speculation may be in one role alone'
              fieldPath: .engine.args
              optionalOldSelf: true
            - rule: '!has(self.prefill.args) || [self.prefill.args.filter(a, ![a.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'',
                ''-'')].all(name, name == '''' || name == ''-dc'' || '' --dtype --quantization --quantization-config -q --hf-overrides
                --hf-config-path --code-revision --kv-cache-dtype --kv-cache-dtype-skip-layers --block-size --attention-backend
                --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-block-size --disable-sliding-window --enable-sliding-window
                --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --enable-hybrid-kv-cache-manager --tokenizer
                --tokenizer-mode --tokenizer-revision --chat-template --chat-template-content-format --default-chat-template-kwargs
                --mm-processor-kwargs --max-model-len --enable-lora --disable-lora --lora-modules''.indexOf('' '' + name)
                < 0))].all(s, size(s) == 0 || (has(self.decode.args) && (self.prefill.args == self.decode.args || (s.all(a,
                a.contains(''='')) && s == self.decode.args.filter(a, ![a.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'',
                ''-'')].all(name, name == '''' || name == ''-dc'' || '' --dtype --quantization --quantization-config -q --hf-overrides
                --hf-config-path --code-revision --kv-cache-dtype --kv-cache-dtype-skip-layers --block-size --attention-backend
                --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-block-size --disable-sliding-window --enable-sliding-window
                --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --enable-hybrid-kv-cache-manager --tokenizer
                --tokenizer-mode --tokenizer-revision --chat-template --chat-template-content-format --default-chat-template-kwargs
                --mm-processor-kwargs --max-model-len --enable-lora --disable-lora --lora-modules''.indexOf('' '' + name)
                < 0))))))'
              message: 'prefill and decode must agree on this flag: move it to engine.args, or give both the same --flag=value'
              fieldPath: .prefill.args
            - rule: '!has(self.decode.args) || [self.decode.args.filter(a, ![a.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'',
                ''-'')].all(name, name == '''' || name == ''-dc'' || '' --dtype --quantization --quantization-config -q --hf-overrides
                --hf-config-path --code-revision --kv-cache-dtype --kv-cache-dtype-skip-layers --block-size --attention-backend
                --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-block-size --disable-sliding-window --enable-sliding-window
                --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --enable-hybrid-kv-cache-manager --tokenizer
                --tokenizer-mode --tokenizer-revision --chat-template --chat-template-content-format --default-chat-template-kwargs
                --mm-processor-kwargs --max-model-len --enable-lora --disable-lora --lora-modules''.indexOf('' '' + name)
                < 0))].all(s, size(s) == 0 || (has(self.prefill.args) && (self.decode.args == self.prefill.args || (s.all(a,
                a.contains(''='')) && s == self.prefill.args.filter(a, ![a.find(''^(-[nqr]|--?[a-z][-_a-z0-9]*)'').replace(''_'',
                ''-'')].all(name, name == '''' || name == ''-dc'' || '' --dtype --quantization --quantization-config -q --hf-overrides
                --hf-config-path --code-revision --kv-cache-dtype --kv-cache-dtype-skip-layers --block-size --attention-backend
                --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-block-size --disable-sliding-window --enable-sliding-window
                --disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --enable-hybrid-kv-cache-manager --tokenizer
                --tokenizer-mode --tokenizer-revision --chat-template --chat-template-content-format --default-chat-template-kwargs
                --mm-processor-kwargs --max-model-len --enable-lora --disable-lora --lora-modules''.indexOf('' '' + name)
                < 0))))))'
              message: 'prefill and decode must agree on this flag: move it to engine.args, or give both the same --flag=value'
              fieldPath: .decode.args
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the resource that this status describes.
              conditions:
                description: Whether requests are served, a change is under way, something needs attention, and KV travels
                  as it should.
                items:
                  properties:
                    type:
                      description: Ready, Progressing, Degraded or TransferHealthy. Reconciling and Stalled, for Flux, appear
                        only while true.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause and the next step, for people.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation of the resource that this describes.
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              hasServed:
                type: boolean
                description: True if it has been Ready since it was created or resumed. From then on, not being Ready is an
                  outage.
              prefill:
                properties:
                  desired:
                    description: Engines asked for.
                    type: integer
                  ready:
                    description: Engines that can serve, of any revision.
                    type: integer
                  updated:
                    description: Engines that can serve, and have the current revision.
                    type: integer
                  summary:
                    description: Ready over desired, for `kubectl get`.
                    type: string
                  selector:
                    description: The label selector of this role's pods.
                    type: string
                  revision:
                    description: The revision that the spec asks for.
                    type: string
                  podsPerEngine:
                    type: integer
                    description: Set if the spec asks for engines of several pods.
                  readyEndpoints:
                    type: integer
                    description: The endpoints of the ready engines. Set if some engine has, or is to have, more than one.
                required:
                - desired
                - ready
                - updated
                - summary
                - selector
                - revision
                type: object
                description: The prefill engines.
              decode:
                properties:
                  desired:
                    description: Engines asked for.
                    type: integer
                  ready:
                    description: Engines that can serve, of any revision.
                    type: integer
                  updated:
                    description: Engines that can serve, and have the current revision.
                    type: integer
                  summary:
                    description: Ready over desired, for `kubectl get`.
                    type: string
                  selector:
                    description: The label selector of this role's pods.
                    type: string
                  revision:
                    description: The revision that the spec asks for.
                    type: string
                  podsPerEngine:
                    type: integer
                    description: Set if the spec asks for engines of several pods.
                  readyEndpoints:
                    type: integer
                    description: The endpoints of the ready engines. Set if some engine has, or is to have, more than one.
                required:
                - desired
                - ready
                - updated
                - summary
                - selector
                - revision
                type: object
                description: The decode engines.
              endpoint:
                type: string
                description: The API's address inside the cluster.
              zone:
                type: string
                description: The zone that the engines run in.
              pairingKey:
                type: string
                description: A hash of what prefill and decode must share. Only engines with equal keys are paired.
              pairing:
                properties:
                  planVersion:
                    description: Rises with each change to the pairs' weights or states. `kvpush status` shows them all.
                    type: integer
                  pairs:
                    description: Pairs that routers may use.
                    type: integer
                  active:
                    description: Those of them that have a weight. The rest are spare, slow or failing.
                    type: integer
                  slow:
                    description: Those that are measurably slower than the rest.
                    type: integer
                  failing:
                    description: Those whose handoffs fail.
                    type: integer
                required:
                - planVersion
                - pairs
                - active
                - slow
                - failing
                type: object
                description: A summary of the pairing plan.
              autoscaling:
                properties:
                  state:
                    enum:
                    - Awake
                    - Asleep
                    - Waking
                    type: string
                    description: 'With idleSecondsToZero: Awake, Asleep with no engines, or Waking until both roles serve
                      again.'
                  prefill:
                    type: integer
                    description: The prefill engines that the autoscaler wants while awake. A restarted operator goes on from
                      here.
                  decode:
                    type: integer
                    description: The same for decode.
                  message:
                    type: string
                    description: Why it last changed something.
                  limit:
                    type: string
                    description: What keeps it from meeting the load or the objectives, if anything does.
                type: object
                description: What the autoscaler has decided.
              movedWork:
                properties:
                  toDecodePercent:
                    description: Requests that decode served whole, because prefill was busy.
                    type: integer
                  toPrefillPercent:
                    description: Requests that prefill served whole, because decode was busy.
                    type: integer
                  standInPercent:
                    default: 0
                    description: Requests for which one decode engine did prefill's job, and pushed the KV to another.
                    type: integer
                  latePercent:
                    description: The same as measured.latePercent.
                    type: integer
                required:
                - toDecodePercent
                - toPrefillPercent
                - latePercent
                type: object
                description: 'With objectives: how the last minute''s requests were placed.'
              measured:
                properties:
                  requests:
                    default: 0
                    description: Requests to generate that ended in the last minute. Those invalid, over a quota or left early
                      do not count.
                    type: integer
                  goodPercent:
                    default: 0
                    description: Those that were served, within the objectives if there are any.
                    type: integer
                  latePercent:
                    default: 0
                    description: Those that missed an objective, even if their clients then left.
                    type: integer
                  shedPercent:
                    default: 0
                    description: Those that got 429 for want of room.
                    type: integer
                  failedPercent:
                    default: 0
                    description: Those that got a 5xx, or whose streams broke.
                    type: integer
                  reusedPercent:
                    default: 0
                    description: 'Of the prompt tokens that had been sent before: those that were cached where they were needed.'
                    type: integer
                  movedPercent:
                    default: 0
                    description: Those that were moved from another engine's cache.
                    type: integer
                  recomputedPercent:
                    default: 0
                    description: Those that were computed again.
                    type: integer
                  engines:
                    description: The engines that serve.
                    items:
                      properties:
                        name:
                          description: The engine's first pod. The figures need KVPush, and are over all of its endpoints.
                          type: string
                        stepMilliseconds:
                          type: number
                          description: How long a step takes, with its present streams and no prompt. It is unset until there
                            were 64 such steps.
                        streams:
                          type: integer
                          description: Answers that it is writing.
                        cacheUsePercent:
                          type: integer
                          description: The share of its KV cache that running requests hold.
                        cacheHitPercent:
                          type: integer
                          description: The share of its latest prompts' tokens that it found cached. Those whose KV it received
                            do not count.
                      required:
                      - name
                      type: object
                    type: array
                type: object
                description: How requests have ended, and how each engine is doing. It is renewed once a minute.
              restarts:
                properties:
                  count:
                    default: 0
                    description: Crashes and restarts since the resource was created. Rollouts, scaling and node drains do
                      not count.
                    type: integer
                  latest:
                    description: The latest of them, newest first.
                    items:
                      properties:
                        pod:
                          description: The engine's or router's pod.
                          type: string
                        at:
                          description: When it ended, or was evicted.
                          type: string
                        reason:
                          description: Crashed, Evicted, NodeLost, or the reason for which kvpush restarted it.
                          type: string
                        cause:
                          description: What happened, for people.
                          type: string
                      required:
                      - pod
                      - at
                      - reason
                      - cause
                      type: object
                    type: array
                type: object
                description: Crashes and restarts, with their causes.
              notices:
                items:
                  properties:
                    reason:
                      description: ConnectorOutOfDate, DoubtfulSetting, ObjectivesMissed, RestartDue or SlowEngine.
                      type: string
                    message:
                      description: What it is, and what to do.
                      type: string
                  required:
                  - reason
                  - message
                  type: object
                type: array
                description: What is worth knowing, though the resource is not Degraded by it.
              model:
                properties:
                  uri:
                    description: The model.uri that the commit is of.
                    type: string
                  revision:
                    type: string
                    description: The model.revision that it was resolved from.
                  commit:
                    description: The hub commit that every engine loads, until model.uri or model.revision changes.
                    type: string
                required:
                - uri
                - commit
                type: object
                description: 'For a model on the hub: the commit that the resource began with.'
              rollout:
                properties:
                  revision:
                    description: The number of the revision that the spec asks for.
                    type: integer
                  state:
                    enum:
                    - Checking
                    - Paused
                    - Replacing
                    - Complete
                    - HeldBack
                    type: string
                    description: Checking, Paused, Replacing, Complete or HeldBack.
                  check:
                    enum:
                    - Preflight
                    - Answers
                    - Handoff
                    - Canary
                    - Crashes
                    type: string
                    description: The check that it has yet to pass, or has failed.
                  message:
                    description: The same, for people.
                    type: string
                required:
                - revision
                - state
                - message
                type: object
                description: How far the spec's revision has got.
              revisions:
                items:
                  properties:
                    number:
                      description: Rises with each revision, and with each new try.
                      type: integer
                    prefill:
                      description: The hash in the names of its prefill pods.
                      type: string
                    decode:
                      description: The same for decode.
                      type: string
                    spec:
                      description: The parts of the spec that shape its engines, as JSON.
                      type: string
                    createdAt:
                      type: string
                      description: When the operator first saw it.
                    passed:
                      description: The checks that it has passed, or was not held to.
                      items:
                        enum:
                        - Preflight
                        - Answers
                        - Handoff
                        - Canary
                        - Crashes
                        type: string
                      type: array
                    canarySince:
                      type: string
                      description: When it first had all of its canary's share.
                    isGood:
                      default: false
                      description: It has passed every check, and has served. A later revision that fails goes back to it.
                      type: boolean
                    isComplete:
                      default: false
                      description: It has replaced all older engines.
                      type: boolean
                    failure:
                      properties:
                        check:
                          enum:
                          - Preflight
                          - Answers
                          - Handoff
                          - Canary
                          - Crashes
                          type: string
                          description: The check that it failed.
                        reason:
                          description: The cause, as one word for programs.
                          type: string
                        message:
                          description: The cause and the next step, for people.
                          type: string
                        edit:
                          description: A hash of the spec at that time, less its counts. Once that changes, it is tried again.
                          type: string
                      required:
                      - check
                      - reason
                      - message
                      - edit
                      type: object
                      description: Set if it has failed a check.
                  required:
                  - number
                  - prefill
                  - decode
                  - spec
                  type: object
                type: array
                description: The latest revisions, oldest first. `kvpush rollout history` shows them.
              starting:
                items:
                  properties:
                    pod:
                      description: An engine's pod.
                      type: string
                    stage:
                      description: Scheduling, Image, Weights, Compiling or Warming.
                      enum:
                      - Scheduling
                      - Image
                      - Weights
                      - Compiling
                      - Warming
                      type: string
                    percent:
                      type: integer
                      description: Of the weights, that are in the pod. It is unset for those that stream from S3.
                  required:
                  - pod
                  - stage
                  type: object
                type: array
                description: Where the first few pods that are starting have got to.
              adapters:
                items:
                  properties:
                    name:
                      description: Its name in model.adapters.
                      type: string
                    origin:
                      description: A hash of its uri and revision.
                      type: string
                    commit:
                      type: string
                      description: 'For one on the hub: the commit that every engine loads, until its uri or revision changes.'
                    version:
                      type: string
                      description: A hash of its files.
                    loaded:
                      default: 0
                      description: The engines that serve it.
                      type: integer
                    problem:
                      type: string
                      description: Why some engine does not.
                  required:
                  - name
                  - origin
                  type: object
                type: array
                description: Each of model.adapters.
              operatorLease:
                type: string
                description: The namespace and name of the operator's Lease. This status is current only while that is being
                  renewed.
            type: object
            description: What is running, and what needs attention.
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
          message: the name must start with a letter and hold at most 63 lower-case letters, digits and dashes

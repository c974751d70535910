# Generated from src/gpuherd/model/api.py by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: herdnodes.gpuherd.io
spec:
  group: gpuherd.io
  scope: Cluster
  names:
    kind: HerdNode
    plural: herdnodes
    categories:
    - gpuherd
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Pool
      type: string
      jsonPath: .spec.pool
    - name: Mode
      type: string
      jsonPath: .spec.mode
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        properties:
          metadata:
            type: object
          spec:
            type: object
            properties:
              mode:
                description: How GPUs are offered. Observe offers none.
                type: string
                enum:
                - DRA
                - DevicePlugin
                - Observe
                default: Observe
              maxShares:
                description: How many claims may hold one GPU.
                type: integer
                format: int64
                minimum: 1
                maximum: 1000
                default: 1
              fractional:
                description: 'DevicePlugin only: pods also ask for amounts.'
                type: boolean
                default: false
              onFault:
                description: What is done about a faulty GPU.
                type: string
                enum:
                - Evict
                - Report
                - Taint
                default: Taint
              memoryOverrides:
                description: Memory by PCI ID (8086:56a0), for GPUs whose driver reports none.
                type: object
                additionalProperties:
                  x-kubernetes-int-or-string: true
                  anyOf:
                  - type: integer
                  - type: string
                  pattern: ^[1-9][0-9]{0,14}$|^[1-9][0-9]{0,5}(\.[0-9]{1,3})?([KMGT]i|[kMGT])$
                  minimum: 1
                maxProperties: 64
                x-kubernetes-validations:
                - rule: self.all(key, key.matches('^[0-9a-f]{4}:[0-9a-f]{4}$'))
                  message: each key must match ^[0-9a-f]{4}:[0-9a-f]{4}$
              vendor:
                description: Offer only this vendor's GPUs, and take no node that has none of them.
                type: string
                enum:
                - amd
                - intel
                - nvidia
              allowIDs:
                description: Offer only GPUs with these PCI IDs (8086:56a0). Empty allows all.
                type: array
                items:
                  type: string
                  pattern: ^[0-9a-f]{4}:[0-9a-f]{4}$
              denyIDs:
                description: Never offer GPUs with these PCI IDs, even if allowed.
                type: array
                items:
                  type: string
                  pattern: ^[0-9a-f]{4}:[0-9a-f]{4}$
              pool:
                description: The pool that these settings come from.
                type: string
              servedBy:
                description: Other stacks that have served this node's GPUs. gpuherd then offers none.
                type: array
                items:
                  type: string
            default: {}
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                format: int64
              gpus:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                    vendor:
                      type: string
                    type:
                      type: string
                      enum:
                      - gpu
                      - partition
                    product:
                      type: string
                    pciAddress:
                      type: string
                    pciID:
                      type: string
                    physicalFunction:
                      type: string
                    uuid:
                      type: string
                    memoryBytes:
                      type: integer
                      format: int64
                    health:
                      type: string
                      enum:
                      - Healthy
                      - Lost
                      - Unavailable
                    message:
                      description: Why the GPU is not healthy, or its pool leaves it out.
                      type: string
                    maxShares:
                      description: How many claims may hold it; absent if not offered.
                      type: integer
                      format: int64
                  required:
                  - name
                  - vendor
                  - pciAddress
                  - health
              problems:
                description: What discovery could not read or use.
                type: array
                items:
                  type: string
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                      enum:
                      - 'False'
                      - 'True'
                      - Unknown
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
          apiVersion:
            type: string
          kind:
            type: string
        description: One node's settings and GPUs. It has the Node's name, and is owned by it.

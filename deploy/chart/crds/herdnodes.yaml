# Generated from src/gpuherd/apis/gpuherd by `make generate`.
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
                description: 'How the node offers its GPUs: to ResourceClaims (DRA), as extended resources
                  (DevicePlugin), or not at all (Observe).'
                type: string
                enum:
                - DRA
                - DevicePlugin
                - Observe
                default: Observe
              maxShares:
                description: How many claims or containers may hold one GPU at the same time.
                type: integer
                format: int64
                minimum: 1
                maximum: 1000
                default: 1
              fractional:
                description: 'Mode DevicePlugin only: whether pods can also ask for amounts of a GPU''s
                  memory, millicores and tiles. Such pods are placed by gpuherd''s scheduler extender.'
                type: boolean
              unsizedContainers:
                description: 'Fractional pools only: what a container takes if it asks for no amount of
                  GPU memory. WholeGpu takes whole GPUs. Share takes one share and the amounts that the
                  container names, as with Intel''s GPU Aware Scheduling.'
                type: string
                enum:
                - Share
                - WholeGpu
              onFault:
                description: What happens to the GPUs of a faulty card. Report leaves them in service,
                  Taint keeps new pods off them, Evict also evicts their pods, and Repair then applies
                  the fault's remedy.
                type: string
                enum:
                - Evict
                - Repair
                - Report
                - Taint
              faultEffect:
                description: The effect of a fault's taint, with onFault Evict or Repair in mode DRA.
                  With NoSchedule, gpuherd evicts the pods within their disruption budgets. With NoExecute,
                  Kubernetes deletes them and ignores the budgets.
                type: string
                enum:
                - NoExecute
                - NoSchedule
              faultSignals:
                description: 'Severities that replace the default ones, by signal, as in xid-94: Fatal.
                  A Fatal signal causes a fault at once, and a Transient signal after faultSamples samples.'
                type: object
                additionalProperties:
                  type: string
                  enum:
                  - Fatal
                  - Ignore
                  - Transient
                maxProperties: 64
                x-kubernetes-validations:
                - rule: self.all(key, key.matches('^(lost|driver-lost|pcie-fatal|pcie-nonfatal|pcie-correctable|temperature|wedged|reset|unreachable|survivability|recovery-action|ecc-uncorrected|remap-failed|remap-pending|xid|xid-[1-9][0-9]{0,3}|ras-uncorrected|ras-deferred|ras-corrected|bad-page-failed|bad-page-pending)$'))
                  message: each key must match ^(lost|driver-lost|pcie-fatal|pcie-nonfatal|pcie-correctable|temperature|wedged|reset|unreachable|survivability|recovery-action|ecc-uncorrected|remap-failed|remap-pending|xid|xid-[1-9][0-9]{0,3}|ras-uncorrected|ras-deferred|ras-corrected|bad-page-failed|bad-page-pending)$
              faultRemedies:
                description: 'Remedies that replace both the driver''s advice and the default ones, by
                  signal, as in xid-119: Reboot. An application''s error cannot be given one.'
                type: object
                additionalProperties:
                  type: string
                  enum:
                  - None
                  - Reboot
                  - Replace
                  - Reset
                maxProperties: 64
                x-kubernetes-validations:
                - rule: self.all(key, key.matches('^(lost|driver-lost|pcie-fatal|pcie-nonfatal|pcie-correctable|temperature|wedged|reset|unreachable|survivability|recovery-action|ecc-uncorrected|remap-failed|remap-pending|xid|xid-[1-9][0-9]{0,3}|ras-uncorrected|ras-deferred|ras-corrected|bad-page-failed|bad-page-pending)$'))
                  message: each key must match ^(lost|driver-lost|pcie-fatal|pcie-nonfatal|pcie-correctable|temperature|wedged|reset|unreachable|survivability|recovery-action|ecc-uncorrected|remap-failed|remap-pending|xid|xid-[1-9][0-9]{0,3}|ras-uncorrected|ras-deferred|ras-corrected|bad-page-failed|bad-page-pending)$
              faultSamples:
                description: How many samples of a Transient signal within 5 minutes cause a fault.
                type: integer
                format: int64
                minimum: 1
                maximum: 100
              faultQuietSeconds:
                description: For how many seconds a card must show no signal before its fault ends. The
                  time doubles with each relapse, which is a new fault within a day of a recovery.
                type: integer
                format: int64
                minimum: 1
                maximum: 86400
              faultRelapses:
                description: The number of relapses at which a fault is latched, so that only `gpuherd
                  clear` or a repair ends it. With 0, every fault is latched.
                type: integer
                format: int64
                minimum: 0
                maximum: 20
              maxTemperature:
                description: "The temperature in \xB0C above which a card shows the signal temperature.\
                  \ It replaces the limits of all the card's sensors."
                type: integer
                format: int64
                minimum: 30
                maximum: 150
              repairTestPod:
                description: The name of a PodTemplate in gpuherd's namespace. Its pod must pass on a
                  repaired card before the card returns to service. This needs the chart's repair.testPods.
                type: string
                pattern: ^[a-z0-9.-]{0,253}$
              repairsPerWeek:
                description: How often a card is repaired within seven days. After one more fault, it
                  needs to be replaced.
                type: integer
                format: int64
                minimum: 1
                maximum: 10000
              repairRelapseSeconds:
                description: If the same fault returns within this many seconds of a repair, that repair
                  has not helped, and the next remedy is needed.
                type: integer
                format: int64
                minimum: 0
                maximum: 604800
              repairTimeoutSeconds:
                description: How long a repair waits for a process to close the card, for a pod to end
                  after its grace period, for the card after a reboot, or for the test pod.
                type: integer
                format: int64
                minimum: 5
                maximum: 86400
              rebootCondition:
                description: If this is set, a node with a card that needs a reboot is drained, and then
                  gets a Node condition of this type for another program to act on. TYPE=False gives it
                  the status False. This needs the chart's repair.drainNodes.
                type: string
                pattern: ^([A-Za-z][A-Za-z0-9./-]{0,200}(=False)?)?$
              replacementCondition:
                description: The same as rebootCondition, for a node with a card that needs to be replaced.
                type: string
                pattern: ^([A-Za-z][A-Za-z0-9./-]{0,200}(=False)?)?$
              enforcement:
                description: Whether the GPU's driver holds each share to its memory. Auto sets that limit
                  wherever it works. Required also offers a GPU without the limit only whole, and keeps
                  a container from starting if its limit cannot be set. Off sets no limit.
                type: string
                enum:
                - Auto
                - 'Off'
                - Required
              cooperativeLimits:
                description: 'Whether shares also get limits that a pod could undo: NVIDIA''s MPS for
                  memory and threads, and a mask of compute units on AMD. Use this only among tenants
                  that trust each other.'
                type: boolean
              onOveruse:
                description: What happens to a pod that uses more GPU memory than its share has. Report
                  gives the pod an Event, and Evict also evicts it.
                type: string
                enum:
                - Evict
                - Report
              overuseSeconds:
                description: For how many seconds a pod must stay above its share before onOveruse applies.
                type: integer
                format: int64
                minimum: 0
                maximum: 86400
              memoryOverrides:
                description: 'The memory of GPU models by PCI ID, as in 8086:56a0: 16Gi, in place of what
                  the driver reports.'
                type: object
                additionalProperties:
                  x-kubernetes-int-or-string: true
                  anyOf: &id001
                  - type: integer
                  - type: string
                  pattern: ^[1-9][0-9]{0,14}$|^[1-9][0-9]{0,5}(\.[0-9]{1,3})?([KMGT]i|[kMGT])$
                  minimum: 1
                maxProperties: 64
                x-kubernetes-validations:
                - rule: self.all(key, key.matches('^[0-9a-f]{4}:[0-9a-f]{4}$'))
                  message: each key must match ^[0-9a-f]{4}:[0-9a-f]{4}$
              memoryReserved:
                description: How much of each GPU's memory is not offered to pods. It is not subtracted
                  from a size in memoryOverrides.
                x-kubernetes-int-or-string: true
                anyOf: *id001
                pattern: ^[1-9][0-9]{0,14}$|^[1-9][0-9]{0,5}(\.[0-9]{1,3})?([KMGT]i|[kMGT])$
                minimum: 1
              vendor:
                description: Offer only this vendor's GPUs. The pool then selects no node that has none
                  of them.
                type: string
                enum:
                - amd
                - intel
                - nvidia
              allowIDs:
                description: Offer only the GPUs with these PCI IDs, such as 8086:56a0. Empty allows all
                  GPUs.
                type: array
                items:
                  type: string
                  pattern: ^[0-9a-f]{4}:[0-9a-f]{4}$
              denyIDs:
                description: Never offer the GPUs with these PCI IDs, even if allowIDs lists them.
                type: array
                items:
                  type: string
                  pattern: ^[0-9a-f]{4}:[0-9a-f]{4}$
              allocationPolicy:
                description: 'Mode DevicePlugin only: which GPU a container gets. The policy balanced
                  spreads pods over the GPUs, and packed fills one GPU after another. The policy none
                  packs them in a fractional pool, and otherwise spreads them.'
                type: string
                enum:
                - balanced
                - none
                - packed
              monitoring:
                description: 'Mode DevicePlugin only: the resources that give a container a node''s Intel
                  GPUs for monitoring, without a share. The value single offers gpu.intel.com/monitoring,
                  and split offers one resource for each kernel driver.'
                type: string
                enum:
                - none
                - single
                - split
              byPath:
                description: 'Mode DevicePlugin only: the links that a container finds in /dev/dri/by-path.
                  The value single gives it those of its own GPUs, and all gives it the node''s whole
                  directory.'
                type: string
                enum:
                - all
                - none
                - single
              partitioning:
                description: Whether and how gpuherd divides the cards into partitions.
                type: object
                properties:
                  mode:
                    description: AsFound offers the partitions that a card has, and changes none. Declared
                      gives cards the layouts. OnDemand makes a MIG instance for each claim that is allocated
                      one.
                    type: string
                    enum:
                    - AsFound
                    - Declared
                    - OnDemand
                  layouts:
                    description: For the mode Declared. A card gets the first layout that selects it,
                      and is left as it is if none does.
                    type: array
                    items:
                      type: object
                      properties:
                        cards:
                          description: 'The cards that get this layout: by name, as in gpu-0000-07-00-0,
                            or by number. A node''s cards of one vendor are numbered from 0, in the order
                            of their PCI addresses. Empty means all of that vendor''s cards.'
                          type: array
                          items:
                            x-kubernetes-int-or-string: true
                            anyOf:
                            - type: integer
                            - type: string
                            minimum: 0
                            maximum: 255
                            pattern: ^gpu-[0-9a-f]{4,8}-[0-9a-f]{2}-[0-9a-f]{2}-[0-7]$
                          maxItems: 64
                        pciIDs:
                          description: If this is set, only the cards with these PCI IDs get the layout.
                          type: array
                          items:
                            type: string
                            pattern: ^[0-9a-f]{4}:[0-9a-f]{4}$
                          maxItems: 64
                        mig:
                          description: 'For NVIDIA''s cards: how many MIG instances of each profile, as
                            in 1g.10gb: 7. An empty map turns MIG off.'
                          type: object
                          additionalProperties:
                            type: integer
                            format: int64
                            minimum: 1
                            maximum: 8
                          maxProperties: 8
                          x-kubernetes-validations:
                          - rule: self.all(key, key.matches('^[1-9]g[.][0-9]{1,4}gb([+-][a-z.]{1,12})?$'))
                            message: each key must match ^[1-9]g[.][0-9]{1,4}gb([+-][a-z.]{1,12})?$
                        amdComputeMode:
                          description: 'For AMD''s cards: the compute partition mode. SPX leaves a card
                            whole.'
                          type: string
                          enum:
                          - CPX
                          - DPX
                          - QPX
                          - SPX
                          - TPX
                        amdMemoryMode:
                          description: 'With amdComputeMode: the memory partition mode that the card must
                            already have. gpuherd never changes it, since that takes a reload of the driver.'
                          type: string
                          enum:
                          - NPS1
                          - NPS2
                          - NPS4
                          - NPS8
                        virtualFunctions:
                          description: 'For Intel''s cards: the number of SR-IOV virtual functions. 0
                            leaves a card whole.'
                          type: integer
                          format: int64
                          minimum: 0
                          maximum: 255
                      x-kubernetes-validations: &id002
                      - rule: '[has(self.mig), has(self.amdComputeMode), has(self.virtualFunctions)].exists_one(x,
                          x)'
                        message: a layout needs exactly one of mig, amdComputeMode and virtualFunctions
                      - rule: '!has(self.amdMemoryMode) || has(self.amdComputeMode)'
                        message: amdMemoryMode needs amdComputeMode
                    maxItems: 16
                  maxUnavailable:
                    description: How many of the pool's cards may be out of service for a change at the
                      same time. A node never has more than one.
                    type: integer
                    format: int64
                    minimum: 1
                    maximum: 10000
                x-kubernetes-validations:
                - rule: (has(self.mode) && self.mode == 'Declared') == (has(self.layouts) && size(self.layouts)
                    > 0)
                  message: the mode Declared needs layouts, and no other mode has them
              partitionStrategy:
                description: How the extended resource of a MIG device or an AMD partition is named. With
                  single, it is that of a whole GPU. With mixed, it names the partition profile, as in
                  nvidia.com/mig-1g.5gb.
                type: string
                enum:
                - mixed
                - single
              renameShared:
                description: 'Mode DevicePlugin only: whether NVIDIA''s resources end in .shared if maxShares
                  is above 1, as in nvidia.com/gpu.shared.'
                type: boolean
              nvidiaRuntime:
                description: 'Mode DevicePlugin without fractional only: whether NVIDIA''s container runtime
                  gives containers the driver, in place of CDI.'
                type: boolean
              nvidiaGds:
                description: Whether a container with an NVIDIA GPU also gets the devices of GPUDirect
                  Storage. Auto means that it does if the kernel module nvidia_fs is loaded.
                type: string
                enum:
                - Always
                - Auto
                - Never
              nvidiaMofed:
                description: Whether a container with an NVIDIA GPU also gets all of the node's InfiniBand
                  verbs devices. Auto means that it does if the kernel module nvidia_fs is loaded.
                type: string
                enum:
                - Always
                - Auto
                - Never
              nvidiaGdrcopy:
                description: Whether a container with an NVIDIA GPU also gets the device of GDRCopy. Auto
                  means that it does if the kernel module gdrdrv is loaded.
                type: string
                enum:
                - Always
                - Auto
                - Never
              nvidiaImexChannels:
                description: The numbers of the IMEX channels that a container with an NVIDIA GPU gets,
                  if its node has them.
                type: array
                items:
                  type: integer
                  format: int64
                  minimum: 0
                  maximum: 2047
                maxItems: 64
              pciGroupingLevel:
                description: 'Fractional pools only: GPUs form a PCI group if this many leading parts
                  of their PCI paths are equal. The groups go into the label gpu.intel.com/pci-groups.
                  0 forms no groups.'
                type: integer
                format: int64
                minimum: 0
                maximum: 16
              automatic:
                description: Whether the node's pool has the mode Auto, so that the controller chooses
                  the node's mode.
                type: boolean
              changingTo:
                description: The mode to which a node of an Auto pool is about to change. While this is
                  set, the node takes no new GPU pod.
                type: string
                enum:
                - DRA
                - DevicePlugin
              claimsOnly:
                description: Whether the node serves only claims in mode DRA, because its kubelet is too
                  old to serve extended resources through DRA.
                type: boolean
              pool:
                description: The name of the GpuPool that these settings come from.
                type: string
              servedBy:
                description: The resources of other device plugins, and the other DRA drivers, that have
                  offered this node's GPUs. While any is listed, gpuherd offers no GPU on the node.
                type: array
                items:
                  type: string
              migration:
                description: The step of `gpuherd migrate` that applies to the node. With TakeOver, the
                  agent replaces a vendor's device plugin. With GiveBack, it gives the resources back
                  to that plugin.
                type: string
                enum:
                - ''
                - GiveBack
                - TakeOver
              kubelet:
                description: The address and port at which the agent calls the kubelet. It is set only
                  in a fractional pool, or if the node has a profile.
                type: string
              steering:
                description: 'Fractional pools only: the Node''s labels that influence which GPU a pod
                  gets, such as those of Intel''s GPU Aware Scheduling.'
                type: object
                additionalProperties:
                  type: string
              taints:
                description: The taints that the agent must put on GPUs. They come from GpuCordons and
                  GpuRepairs, and in mode DevicePlugin also from DeviceTaintRules.
                type: array
                items:
                  type: object
                  properties:
                    taint:
                      description: The taint that the agent puts on the GPU.
                      type: object
                      properties:
                        key:
                          description: The key, such as gpuherd.io/fault.
                          type: string
                        effect:
                          description: The effect, as in a DRA device taint.
                          type: string
                        value:
                          description: For a fault, the signal. For gpuherd's own drains, repair or partition.
                          type: string
                        timeAdded:
                          description: When the taint began.
                          type: string
                          format: date-time
                      required:
                      - key
                      - effect
                    gpu:
                      description: The name of the GPU to taint. Empty means all of the node's GPUs.
                      type: string
                    reason:
                      description: 'Why the GPU is tainted: the cordon''s reason, or the DeviceTaintRule''s
                        name.'
                      type: string
                  required:
                  - taint
              repairs:
                description: What the agent must do for the node's GpuRepairs.
                type: array
                items:
                  type: object
                  properties:
                    uid:
                      description: The UID of the GpuRepair.
                      type: string
                    card:
                      description: The name of the card that is repaired.
                      type: string
                    action:
                      description: Reset the cards and check them, only Check them, offer the card to
                        the Test pod, Return it after that test, or Hold it out of service.
                      type: string
                      enum:
                      - Check
                      - Hold
                      - Reset
                      - Return
                      - Test
                    neighbours:
                      description: The other cards that have been drained for the reset.
                      type: array
                      items:
                        type: string
                    remedy:
                      description: 'With Hold: what the card needs now.'
                      type: string
                      enum:
                      - None
                      - Reboot
                      - Replace
                      - Reset
                    latch:
                      description: 'With Hold: whether the card''s fault must no longer end by itself.'
                      type: boolean
                    message:
                      description: 'With Hold: why the repair has been escalated.'
                      type: string
                  required:
                  - uid
                  - card
                  - action
              repartition:
                description: The cards that have been emptied, so that the agent may change their partitions.
                type: array
                items:
                  type: string
              partitionManagers:
                description: By vendor, the Node's label that shows another partition manager to run the
                  cards. It is set only if the pool's partitioning is not AsFound.
                type: object
                additionalProperties:
                  type: string
              noExecute:
                description: The faulty cards that the breaker has allowed to get a NoExecute taint, so
                  that Kubernetes deletes their pods. See faultEffect.
                type: array
                items:
                  type: string
              idleSeconds:
                description: For each namespace with the label gpuherd.io/idle-after, the seconds after
                  which the agent reports a pod as idle.
                x-kubernetes-map-type: atomic
                type: object
                additionalProperties:
                  type: integer
                  format: int64
              idleCheck:
                description: The UID of a GpuPreemption that is about to evict idle pods. Setting it makes
                  the agent report again, which shows that status.idlePods is current.
                type: string
              nvidiaPause:
                description: The Node's label, as KEY=VALUE, by which NVIDIA's gpu-operator has paused
                  the clients of the GPUs. While this is set, the agent keeps NVML closed.
                type: string
              features:
                description: The node's features that labelling rules can match, and that the agent must
                  therefore report.
                x-kubernetes-map-type: atomic
                type: object
                additionalProperties:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
              profile:
                description: The PerformanceProfile that the agent must apply. If this is absent, the
                  kubelet is left as it is.
                type: object
                properties:
                  name:
                    description: The PerformanceProfile's name. Empty asks the agent to restore the kubelet's
                      own settings.
                    type: string
                  spec:
                    description: The profile's spec, as JSON.
                    type: string
                  snippet:
                    description: The profile's annotation kubeletconfig.experimental, which has further
                      kubelet settings.
                    type: string
                  dra:
                    description: The profile's annotation performance.openshift.io/dra-resource-management,
                      which hands the CPUs over to DRA if it is true.
                    type: string
                  foreign:
                    description: Whether OpenShift's operator applies the profile, so that the agent only
                      runs the CPU driver.
                    type: boolean
                  retry:
                    description: The annotations gpuherd.io/retry of the profile and the Node. A new value
                      makes the agent try a failed change again.
                    type: string
                  turn:
                    description: The value of status.profile.change for which the controller has begun
                      to update this node. It is empty at other times.
                    type: string
                  drained:
                    description: Whether the node has been drained, so that the agent may make the change
                      and restart the kubelet.
                    type: boolean
            default: {}
          status:
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec for which the agent wrote this report.
                type: integer
                format: int64
              gpus:
                description: The node's GPUs, including partitions and lost GPUs.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The GPU's name, which comes from its PCI address, as in gpu-0000-03-00-0.
                      type: string
                    vendor:
                      description: The GPU's vendor, one of amd, intel, nvidia.
                      type: string
                    type:
                      description: The value partition means a MIG device or an AMD compute partition,
                        and gpu means any other GPU.
                      type: string
                      enum:
                      - gpu
                      - partition
                    product:
                      description: The name of the GPU's model, or its PCI ID if no name is known.
                      type: string
                    pciAddress:
                      description: The GPU's PCI address, as in 0000:03:00.0.
                      type: string
                    pciID:
                      description: The GPU's PCI vendor and device IDs, as in 8086:56c0.
                      type: string
                    physicalFunction:
                      description: For an SR-IOV virtual function, the PCI address of its card.
                      type: string
                    uuid:
                      description: The GPU's UUID, if its driver gives one.
                      type: string
                    serial:
                      description: The serial number of the GPU's card. It is absent if unknown, or equal
                        to uuid.
                      type: string
                    resetGroup:
                      description: An ID that is equal for the cards that can only be reset together.
                      type: string
                    memoryBytes:
                      description: The GPU's memory in bytes. It is absent if unknown.
                      type: integer
                      format: int64
                    cardMemoryBytes:
                      description: For a partition, the memory of its whole card in bytes, if known.
                      type: integer
                      format: int64
                    health:
                      description: The GPU's health. Faulty means that its card has a fault, Unavailable
                        that it is on the PCI bus but cannot be used, and Lost that it has left the bus.
                      type: string
                      enum:
                      - Faulty
                      - Healthy
                      - Lost
                      - Unavailable
                    message:
                      description: Why the GPU is not healthy, is tainted, or is left out by its pool.
                      type: string
                    maxShares:
                      description: How many claims or containers may hold the GPU. It is absent if the
                        GPU is not offered.
                      type: integer
                      format: int64
                    fault:
                      description: The current fault of the GPU's card, if it has one.
                      type: object
                      properties:
                        kind:
                          description: The signal that caused the fault, such as xid-79. It is also the
                            value of the fault's taint.
                          type: string
                        message:
                          description: The error that the hardware or its driver has shown.
                          type: string
                        since:
                          description: When the fault began.
                          type: string
                          format: date-time
                        latched:
                          description: Whether only `gpuherd clear` or a repair ends the fault.
                          type: boolean
                        remedy:
                          description: 'What would end the fault: None, a Reset, a Reboot, or to Replace
                            the card.'
                          type: string
                          enum:
                          - None
                          - Reboot
                          - Replace
                          - Reset
                      required:
                      - kind
                      - message
                      - since
                      - latched
                    recoversAt:
                      description: When the fault will end, if the card keeps showing no signal.
                      type: string
                      format: date-time
                    errorCounts:
                      description: The card's counters of fatal errors that the agent has already acted
                        on, by signal. They are reported only while the card has no fault.
                      type: object
                      additionalProperties:
                        type: integer
                        format: int64
                    taints:
                      description: The taints that keep new pods off the GPU.
                      type: array
                      items:
                        type: object
                        properties:
                          key:
                            description: The key, such as gpuherd.io/fault.
                            type: string
                          effect:
                            description: The effect, as in a DRA device taint.
                            type: string
                          value:
                            description: For a fault, the signal. For gpuherd's own drains, repair or
                              partition.
                            type: string
                          timeAdded:
                            description: When the taint began.
                            type: string
                            format: date-time
                        required:
                        - key
                        - effect
                    pluginResource:
                      description: The extended resource that the GPU would count as in mode DevicePlugin.
                        It is set only in the other modes.
                      type: string
                    kernelDriver:
                      description: The GPU's kernel driver, such as i915.
                      type: string
                    driverVersion:
                      description: The version of the GPU's driver, if it is known.
                      type: string
                    memoryLimit:
                      description: The value kernel means that the GPU's driver holds each new share to
                        the memory that it asks for. The field is absent if the value is none.
                      type: string
                      enum:
                      - kernel
                      - none
                    integrated:
                      description: Whether the GPU is integrated, and so uses the system's memory.
                      type: boolean
                    profile:
                      description: For a partition, its partition profile, such as 1g.10gb.
                      type: string
                    onDemand:
                      description: Whether the GPU is a card whose MIG instances are made on demand. They
                        are not listed, and can have any of the node's migProfiles for its PCI ID.
                      type: boolean
                    linkGroup:
                      description: An ID that is equal for the GPUs that NVLink, xGMI or Xe Link joins.
                      type: string
                    linkPeers:
                      description: The PCI addresses of the cards that the GPU has links to, once for
                        each link. It is absent if all pairs of its link group are linked alike.
                      type: array
                      items:
                        type: string
                    pcieSwitch:
                      description: The nearest PCIe switch that the GPU shares with another card, as the
                        PCI address of its upstream port.
                      type: string
                    pcieRoot:
                      description: The root of the GPU's PCI tree, as in pci0000:00.
                      type: string
                    numaNode:
                      description: The GPU's NUMA node, if the kernel knows it.
                      type: integer
                      format: int64
                    tiles:
                      description: The number of the GPU's tiles. It is absent if the GPU has one.
                      type: integer
                      format: int64
                    hostUsersOnly:
                      description: 'Whether a pod with hostUsers: false would be unable to open the GPU''s
                        device nodes.'
                      type: boolean
                    resource:
                      description: 'Mode DevicePlugin only: the extended resource that the GPU counts
                        as.'
                      type: string
                    deviceID:
                      description: 'Mode DevicePlugin only: the GPU''s ID in its vendor''s own device
                        plugin.'
                      type: string
                    pciClass:
                      description: 'Mode DevicePlugin only: the GPU''s PCI class, as in 0380.'
                      type: string
                    pciGroup:
                      description: 'Mode DevicePlugin only: the GPU''s PCI group, as pciGroupingLevel
                        defines it.'
                      type: string
                  required:
                  - name
                  - vendor
                  - pciAddress
                  - health
              problems:
                description: The first 20 things that the agent cannot read or use, such as a card with
                  no driver.
                type: array
                items:
                  type: string
              problemDetails:
                description: The entries of problems, in the same order, each with its kind and its parts.
                type: array
                items:
                  type: object
                  properties:
                    subject:
                      description: 'What has the problem: a GPU''s name, a card''s PCI address, or a path.'
                      type: string
                    cause:
                      description: What is wrong.
                      type: string
                    fix:
                      description: What to do about it, if the agent knows.
                      type: string
                    code:
                      description: The kind of problem, for programs to act on.
                      type: string
                      enum:
                      - DriverNotReady
                      - GpuUnreachable
                      - NoDriver
                      - NotOffered
                      - Other
                      - ServedWithoutCdi
                    pciID:
                      description: The PCI ID of a card that has no driver.
                      type: string
              unservedGpus:
                description: A message for each of the first 20 GPUs of a kind that gpuherd cannot serve.
                type: array
                items:
                  type: string
              devicePlugin:
                description: The state of the agent's device plugins, which serve mode DevicePlugin.
                type: object
                properties:
                  slots:
                    description: The kind of pool whose slots the agent serves. It is absent while the
                      agent's device plugins do not run.
                    type: string
                    enum:
                    - Fractional
                    - Plain
                  resources:
                    description: The Node's extended resources that belong to gpuherd's device plugins.
                    type: array
                    items:
                      type: string
                  rivals:
                    description: The extended resources for which a vendor's device plugin is running
                      on the node.
                    type: array
                    items:
                      type: string
                  settled:
                    description: The resources in rivals that the agent has finished taking over or giving
                      back. See spec.migration.
                    type: array
                    items:
                      type: string
                  vendors:
                    description: The vendors of the node's cards, including cards that cannot be used.
                    type: array
                    items:
                      type: string
                  placements:
                    description: The GPUs that each pod on the node was given.
                    type: array
                    items:
                      type: object
                      properties:
                        uid:
                          description: The pod's UID.
                          type: string
                        containers:
                          description: The GPUs and tiles of each container, by the container's name.
                          type: object
                          additionalProperties:
                            type: array
                            items:
                              type: object
                              properties:
                                gpu:
                                  type: string
                                tiles:
                                  type: array
                                  items:
                                    type: integer
                                    format: int64
                                whole:
                                  type: boolean
                              required:
                              - gpu
                        refusal:
                          description: Why the pod fits on none of the node's GPUs.
                          type: string
                        adopted:
                          description: Whether a vendor's device plugin, and not gpuherd, gave the pod
                            these GPUs.
                          type: boolean
                      required:
                      - uid
                  healthySlots:
                    description: 'Plain pools only: the number of healthy slots of each resource that
                      has a tainted GPU.'
                    type: object
                    additionalProperties:
                      type: integer
                      format: int64
              draProblem:
                description: Why the node's GPUs cannot be served in mode DRA. It is absent if they can.
                type: string
              idle:
                description: 'Whether the node is ready for the change in spec.changingTo: no pod on it
                  holds a GPU, and no ResourceSlice offers one.'
                type: boolean
              features:
                description: The labels that the agent has found for the node, and the features that spec.features
                  asks for.
                x-kubernetes-map-type: atomic
                type: object
                properties:
                  request:
                    description: A digest of the spec.features for which this report was made.
                    type: string
                  sources:
                    description: The labels, the features and any error of each source, such as cpu or
                      pci.
                    type: object
                    additionalProperties:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  problems:
                    description: Errors in the node's feature files and labelling settings.
                    type: array
                    items:
                      type: string
                required:
                - request
              profile:
                description: The agent's progress in applying spec.profile.
                type: object
                properties:
                  order:
                    description: A digest of the spec.profile for which the agent wrote this status.
                    type: string
                  about:
                    description: A digest of spec.profile without turn and drained, which therefore stays
                      the same while the node is updated.
                    type: string
                  state:
                    description: The node's progress with the profile. Current means that the kubelet
                      has the settings, Pending that the node waits for the controller to begin its update,
                      and Ready that it waits to be drained.
                    type: string
                    enum:
                    - Applying
                    - Current
                    - Failed
                    - Pending
                    - Ready
                    - Refused
                    - Releasing
                    - Unknown
                  message:
                    description: Why the node is in this state.
                    type: string
                  change:
                    description: A digest of the change that the kubelet's settings need, if they need
                      one.
                    type: string
                  altered:
                    description: Whether the kubelet has settings from gpuherd.
                    type: boolean
                  cpus:
                    description: The CPUs that the node offers through DRA, as in 2-7.
                    type: string
                  claims:
                    description: The number of claims that hold CPUs of the node.
                    type: integer
                    format: int64
                  lacks:
                    description: What the profile asks for that gpuherd does not apply and the node is
                      not seen to have, such as kernel arguments or huge pages.
                    type: array
                    items:
                      type: string
                required:
                - order
                - about
                - state
              repairs:
                description: The agent's progress with each of spec.repairs.
                type: array
                items:
                  type: object
                  properties:
                    uid:
                      description: The UID of the GpuRepair.
                      type: string
                    step:
                      description: The step that the agent has begun.
                      type: string
                      enum:
                      - Checked
                      - Checking
                      - Held
                      - Releasing
                      - Replaced
                      - Resetting
                      - Restoring
                      - Returned
                      - Waiting
                    bootID:
                      description: The ID of the node's boot in which it did so.
                      type: string
                    cards:
                      description: The card that is repaired, and then its neighbours.
                      type: array
                      items:
                        type: object
                        properties:
                          address:
                            description: The card's PCI address.
                            type: string
                          serial:
                            description: The card's UUID or serial number.
                            type: string
                          pciID:
                            description: The card's PCI vendor and device IDs.
                            type: string
                          gpus:
                            description: The number of GPUs into which the card was divided.
                            type: integer
                            format: int64
                          linkWidths:
                            description: The lanes of each PCIe link between the card and its root port,
                              by PCI address.
                            type: object
                            additionalProperties:
                              type: integer
                              format: int64
                          settings:
                            description: The card's settings that a reset loses, and that the agent restores.
                            type: object
                            additionalProperties:
                              type: string
                        required:
                        - address
                    waitingFor:
                      description: What keeps the agent from its next step.
                      type: string
                    resetError:
                      description: Why the card may not have been reset.
                      type: string
                    failure:
                      description: Why the card must not return to service.
                      type: string
                    inconclusive:
                      description: Whether the failure may be that of the node's software, and not the
                        card's.
                      type: boolean
                    rebooted:
                      description: Whether the node has rebooted during the repair.
                      type: boolean
                    givenToTest:
                      description: Whether a test pod has been given the card.
                      type: boolean
                    escalatedTo:
                      description: The remedy with which the agent has latched the card's fault.
                      type: string
                      enum:
                      - None
                      - Reboot
                      - Replace
                      - Reset
                  required:
                  - uid
                  - step
                  - bootID
                  - cards
              partitions:
                description: The state of each card that the pool's partitioning applies to.
                type: array
                items:
                  type: object
                  properties:
                    card:
                      description: The card's name.
                      type: string
                    state:
                      description: Applied if the card is as its pool asks. Pending if it has to be taken
                        out of service first, and then Changing. Refused if gpuherd will not change it.
                        Failed if a change has failed, which is tried again.
                      type: string
                      enum:
                      - Applied
                      - Changing
                      - Failed
                      - Pending
                      - Refused
                    message:
                      description: What the card waits for, or why it is not changed.
                      type: string
                    needsReset:
                      description: 'With Pending: whether the card must be reset to turn MIG on.'
                      type: boolean
                    record:
                      description: A copy of the agent's record, in case it loses its checkpoint.
                      type: object
                      properties:
                        bootID:
                          description: The ID of the boot in which this was recorded.
                          type: string
                        layout:
                          description: The declared layout that the card has, or is getting.
                          type: object
                          properties:
                            cards:
                              description: 'The cards that get this layout: by name, as in gpu-0000-07-00-0,
                                or by number. A node''s cards of one vendor are numbered from 0, in the
                                order of their PCI addresses. Empty means all of that vendor''s cards.'
                              type: array
                              items:
                                x-kubernetes-int-or-string: true
                                anyOf:
                                - type: integer
                                - type: string
                                minimum: 0
                                maximum: 255
                                pattern: ^gpu-[0-9a-f]{4,8}-[0-9a-f]{2}-[0-9a-f]{2}-[0-7]$
                              maxItems: 64
                            pciIDs:
                              description: If this is set, only the cards with these PCI IDs get the layout.
                              type: array
                              items:
                                type: string
                                pattern: ^[0-9a-f]{4}:[0-9a-f]{4}$
                              maxItems: 64
                            mig:
                              description: 'For NVIDIA''s cards: how many MIG instances of each profile,
                                as in 1g.10gb: 7. An empty map turns MIG off.'
                              type: object
                              additionalProperties:
                                type: integer
                                format: int64
                                minimum: 1
                                maximum: 8
                              maxProperties: 8
                              x-kubernetes-validations:
                              - rule: self.all(key, key.matches('^[1-9]g[.][0-9]{1,4}gb([+-][a-z.]{1,12})?$'))
                                message: each key must match ^[1-9]g[.][0-9]{1,4}gb([+-][a-z.]{1,12})?$
                            amdComputeMode:
                              description: 'For AMD''s cards: the compute partition mode. SPX leaves a
                                card whole.'
                              type: string
                              enum:
                              - CPX
                              - DPX
                              - QPX
                              - SPX
                              - TPX
                            amdMemoryMode:
                              description: 'With amdComputeMode: the memory partition mode that the card
                                must already have. gpuherd never changes it, since that takes a reload
                                of the driver.'
                              type: string
                              enum:
                              - NPS1
                              - NPS2
                              - NPS4
                              - NPS8
                            virtualFunctions:
                              description: 'For Intel''s cards: the number of SR-IOV virtual functions.
                                0 leaves a card whole.'
                              type: integer
                              format: int64
                              minimum: 0
                              maximum: 255
                          x-kubernetes-validations: *id002
                        places:
                          description: That layout's MIG instances, as PROFILE@START. They are restored
                            in these places.
                          type: array
                          items:
                            type: string
                        onDemand:
                          description: Whether the card is partitioned on demand.
                          type: boolean
                        changing:
                          description: Whether a change has begun, and has yet to succeed.
                          type: boolean
                        made:
                          description: The MIG instances that gpuherd has made in this boot, and so may
                            destroy.
                          type: array
                          items:
                            type: string
                        enabledMig:
                          description: Whether gpuherd has turned MIG on in this boot.
                          type: boolean
                        madeFunctions:
                          description: Whether gpuherd has made the card's virtual functions in this boot.
                          type: boolean
                  required:
                  - card
                  - state
                maxItems: 128
              migProfiles:
                description: By PCI ID, the profiles of the cards that are partitioned on demand.
                x-kubernetes-map-type: atomic
                type: object
                additionalProperties:
                  type: array
                  items:
                    type: object
                    properties:
                      name:
                        description: The profile's name, as in 1g.10gb.
                        type: string
                      memoryBytes:
                        description: The memory of one instance, in bytes.
                        type: integer
                        format: int64
                      slices:
                        description: How many of the card's memory slices one instance takes.
                        type: integer
                        format: int64
                      starts:
                        description: The slices at which an instance can start.
                        type: array
                        items:
                          type: integer
                          format: int64
                      takesOfa:
                        description: Whether an instance takes the card's only optical flow accelerator,
                          as +me does.
                        type: boolean
                    required:
                    - name
                    - memoryBytes
                    - slices
                    - starts
              overuse:
                description: The pods that have used more GPU memory than their share has, for at least
                  overuseSeconds.
                type: array
                items:
                  type: object
                  properties:
                    uid:
                      description: The pod's UID.
                      type: string
                    gpu:
                      description: The name of the GPU on which the pod is above its share.
                      type: string
                    shareBytes:
                      description: The GPU memory that the pod asked for, in bytes.
                      type: integer
                      format: int64
                    since:
                      description: When the pod went above its share.
                      type: string
                      format: date-time
                    confirmed:
                      description: When the agent last confirmed the over-use, which it does each minute
                        with onOveruse Evict. The controller evicts the pod only if this time is recent.
                      type: string
                      format: date-time
                  required:
                  - uid
                  - gpu
                  - shareBytes
                  - since
              idlePods:
                description: The pods that have been idle for their spec.idleSeconds.
                type: array
                items:
                  type: object
                  properties:
                    namespace:
                      description: The pod's namespace.
                      type: string
                    name:
                      description: The pod's name.
                      type: string
                    uid:
                      description: The pod's UID.
                      type: string
                    since:
                      description: Since when the agent has seen the pod use no GPU.
                      type: string
                      format: date-time
                    reclaimable:
                      description: Whether the notice has passed too, so that the pod may be evicted.
                      type: boolean
                  required:
                  - namespace
                  - name
                  - uid
                  - since
              unreservedUse:
                description: The first 20 pods that use a GPU of which they hold no share.
                type: array
                items:
                  type: object
                  properties:
                    pod:
                      description: The pod's namespace and name.
                      type: string
                    gpu:
                      description: The name of the GPU that the pod uses.
                      type: string
                  required:
                  - pod
                  - gpu
              limitProblems:
                description: Why shares cannot have the limits that the pool asks for.
                type: array
                items:
                  type: object
                  properties:
                    reason:
                      description: The kind of problem, for programs to act on.
                      type: string
                      enum:
                      - CgroupsV1
                      - Mps
                      - NoController
                      - NoShell
                      - NotDelegated
                      - NotTried
                      - TrialFailed
                      - UnlimitedNeighbour
                      - UnsupportedDriver
                      - UnsupportedGpu
                    cause:
                      description: What is wrong.
                      type: string
                    fix:
                      description: What to do about it, if anything can be done.
                      type: string
                    gpus:
                      description: The names of the GPUs that it concerns.
                      type: array
                      items:
                        type: string
                  required:
                  - reason
                  - cause
              unlimitedPods:
                description: The first 50 pods whose shares have no memory limit on a GPU that supports
                  one.
                type: array
                items:
                  type: object
                  properties:
                    pod:
                      description: The pod's namespace and name, or else its UID.
                      type: string
                    uid:
                      description: The pod's UID.
                      type: string
                    gpu:
                      description: The name of the GPU on which the pod has no limit.
                      type: string
                    cause:
                      description: Why the pod has no limit.
                      type: string
                    failed:
                      description: Whether the pod should have had a limit.
                      type: boolean
                  required:
                  - pod
                  - uid
                  - gpu
                  - cause
              gpuExposure:
                description: Why a pod that asks for no GPU can still get the node's NVIDIA GPUs, and
                  the fix. It is absent if the agent has found no such cause.
                type: string
              claimsPrepared:
                description: Whether the agent has prepared a claim that holds one of the node's GPUs.
                type: boolean
              claimsWithFewerGpus:
                description: The UIDs of the claims in which one request was allocated the same GPU more
                  than once, and so has fewer GPUs than it asked for.
                type: array
                items:
                  type: string
              discovered:
                description: The hardware that the agent has found, for `gpuherd migrate plan`. It is
                  present only if gpuherd does not serve the node's GPUs, and its format may change.
                x-kubernetes-map-type: atomic
                type: object
                x-kubernetes-preserve-unknown-fields: true
              conditions:
                description: The node's current conditions, one of each type.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The condition, such as Ready.
                      type: string
                    status:
                      description: Whether the condition holds.
                      type: string
                      enum:
                      - 'False'
                      - 'True'
                      - Unknown
                    reason:
                      description: The cause, as a code.
                      type: string
                    message:
                      description: The cause, in words.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
          apiVersion:
            type: string
          kind:
            type: string
        description: 'A HerdNode has one node''s settings and GPUs. It has the Node''s name, and the Node
          owns it.


          The controller writes the spec, and the node''s agent writes the status. Do not edit either.'

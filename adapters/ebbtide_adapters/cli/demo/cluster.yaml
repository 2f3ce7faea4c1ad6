# A made-up cluster of twelve nodes, priced by catalog.csv:
#
#   idle-1          is empty
#   old-1           is drifted: the pool no longer allows its instance type
#   work-1..work-5  are underused
#   arm-1           is too large for its one pod, which runs only on arm64
#   db-1..db-3      run a database whose PodDisruptionBudget lets one pod leave at a time
#   batch-1         is held by a pod that must not be disrupted
#
# `&name` marks a value where it first appears, `*name` repeats it, and `<<: *name` repeats it with changes.
apiVersion: v1
kind: List
items:
  - apiVersion: ebbtide.dev/v1
    kind: NodePool
    metadata: {name: general}
    spec:
      template:
        spec:
          requirements:
            - key: node.kubernetes.io/instance-type
              operator: In
              values: [small, medium, large, arm-small, arm-large]
      disruption:
        consolidationPolicy: WhenEmptyOrUnderutilized
        consolidateAfter: 30s
        budgets:
          - nodes: 40%

  - &node
    apiVersion: v1
    kind: Node
    metadata:
      name: db-1
      creationTimestamp: &created "2025-06-02T09:00:00Z"
      labels: &medium-a
        ebbtide.dev/nodepool: general
        karpenter.sh/capacity-type: on-demand
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
        kubernetes.io/hostname: db-1
        node.kubernetes.io/instance-type: medium
        topology.kubernetes.io/zone: zone-a
    spec: {providerID: "fake://db-1"}
    status: &medium
      allocatable: {cpu: "4", memory: 16Gi, pods: "60"}
      conditions: &ready [{type: Ready, status: "True", lastTransitionTime: *created}]
  - <<: *node
    metadata:
      name: idle-1
      creationTimestamp: *created
      labels: {<<: *medium-a, kubernetes.io/hostname: idle-1, node.kubernetes.io/instance-type: small}
    spec: {providerID: "fake://idle-1"}
    status: {allocatable: {cpu: "2", memory: 8Gi, pods: "30"}, conditions: *ready}
  - <<: *node
    metadata:
      name: old-1
      creationTimestamp: *created
      labels: {<<: *medium-a, kubernetes.io/hostname: old-1, node.kubernetes.io/instance-type: old-large}
    spec: {providerID: "fake://old-1"}
    status: &large {allocatable: {cpu: "8", memory: 32Gi, pods: "110"}, conditions: *ready}
  - <<: *node
    metadata:
      name: batch-1
      creationTimestamp: *created
      labels: &medium-b {<<: *medium-a, kubernetes.io/hostname: batch-1, topology.kubernetes.io/zone: zone-b}
    spec: {providerID: "fake://batch-1"}
  - <<: *node
    metadata:
      name: db-2
      creationTimestamp: *created
      labels: {<<: *medium-b, kubernetes.io/hostname: db-2}
    spec: {providerID: "fake://db-2"}
  - <<: *node
    metadata:
      name: db-3
      creationTimestamp: *created
      labels: {<<: *medium-a, kubernetes.io/hostname: db-3}
    spec: {providerID: "fake://db-3"}
  - <<: *node
    metadata:
      name: work-1
      creationTimestamp: *created
      labels: &large-a {<<: *medium-a, kubernetes.io/hostname: work-1, node.kubernetes.io/instance-type: large}
    spec: {providerID: "fake://work-1"}
    status: *large
  - <<: *node
    metadata:
      name: work-2
      creationTimestamp: *created
      labels: &large-b {<<: *medium-b, kubernetes.io/hostname: work-2, node.kubernetes.io/instance-type: large}
    spec: {providerID: "fake://work-2"}
    status: *large
  - <<: *node
    metadata:
      name: work-3
      creationTimestamp: *created
      labels: {<<: *large-a, kubernetes.io/hostname: work-3}
    spec: {providerID: "fake://work-3"}
    status: *large
  - <<: *node
    metadata:
      name: work-4
      creationTimestamp: *created
      labels: {<<: *large-b, kubernetes.io/hostname: work-4}
    spec: {providerID: "fake://work-4"}
    status: *large
  - <<: *node
    metadata:
      name: work-5
      creationTimestamp: *created
      labels: {<<: *medium-a, kubernetes.io/hostname: work-5}
    spec: {providerID: "fake://work-5"}
  - <<: *node
    metadata:
      name: arm-1
      creationTimestamp: *created
      labels:
        <<: *medium-a
        kubernetes.io/arch: arm64
        kubernetes.io/hostname: arm-1
        node.kubernetes.io/instance-type: arm-large
    spec: {providerID: "fake://arm-1"}
    status: *large

  - apiVersion: apps/v1
    kind: ReplicaSet
    metadata: {name: web, namespace: shop, uid: web}
    spec:
      replicas: 6
      selector: {matchLabels: &web-labels {app: web}}
      template:
        metadata: {labels: *web-labels}
        spec: &web-spec {containers: [{name: web, image: web, resources: {requests: {cpu: "500m", memory: 1Gi}}}]}
  - &pod
    apiVersion: v1
    kind: Pod
    metadata: &web
      name: web-0
      namespace: shop
      creationTimestamp: *created
      labels: *web-labels
      ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: web, uid: web, controller: true}]
    spec: {<<: *web-spec, nodeName: work-3}
    status: {phase: Running, conditions: *ready}
  - {<<: *pod, metadata: {<<: *web, name: web-1}, spec: {<<: *web-spec, nodeName: work-1}}
  - {<<: *pod, metadata: {<<: *web, name: web-2}, spec: {<<: *web-spec, nodeName: work-2}}
  - {<<: *pod, metadata: {<<: *web, name: web-3}, spec: {<<: *web-spec, nodeName: work-3}}
  - {<<: *pod, metadata: {<<: *web, name: web-4}, spec: {<<: *web-spec, nodeName: work-4}}
  - {<<: *pod, metadata: {<<: *web, name: web-5}, spec: {<<: *web-spec, nodeName: work-5}}

  - apiVersion: apps/v1
    kind: ReplicaSet
    metadata: {name: api, namespace: shop, uid: api}
    spec:
      replicas: 6
      selector: {matchLabels: &api-labels {app: api}}
      template:
        metadata: {labels: *api-labels}
        spec: &api-spec {containers: [{name: api, image: api, resources: {requests: {cpu: "1500m", memory: 4Gi}}}]}
  - <<: *pod
    metadata: &api
      name: api-0
      namespace: shop
      creationTimestamp: *created
      labels: *api-labels
      ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: api, uid: api, controller: true}]
    spec: {<<: *api-spec, nodeName: old-1}
  - {<<: *pod, metadata: {<<: *api, name: api-1}, spec: {<<: *api-spec, nodeName: work-1}}
  - {<<: *pod, metadata: {<<: *api, name: api-2}, spec: {<<: *api-spec, nodeName: work-1}}
  - {<<: *pod, metadata: {<<: *api, name: api-3}, spec: {<<: *api-spec, nodeName: work-2}}
  - {<<: *pod, metadata: {<<: *api, name: api-4}, spec: {<<: *api-spec, nodeName: work-3}}
  - {<<: *pod, metadata: {<<: *api, name: api-5}, spec: {<<: *api-spec, nodeName: work-5}}

  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: db, namespace: data, uid: db}
    spec:
      replicas: 3
      selector: {matchLabels: &db-labels {app: db}}
      template:
        metadata: {labels: *db-labels}
        spec: &db-spec {containers: [{name: db, image: db, resources: {requests: {cpu: "1", memory: 6Gi}}}]}
  - <<: *pod
    metadata: &db
      name: db-0
      namespace: data
      creationTimestamp: *created
      labels: *db-labels
      ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: db, uid: db, controller: true}]
    spec: {<<: *db-spec, nodeName: db-1}
  - {<<: *pod, metadata: {<<: *db, name: db-1}, spec: {<<: *db-spec, nodeName: db-2}}
  - {<<: *pod, metadata: {<<: *db, name: db-2}, spec: {<<: *db-spec, nodeName: db-3}}
  - apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: db, namespace: data, generation: 1}
    spec: {maxUnavailable: 1, selector: {matchLabels: *db-labels}}
    status: {observedGeneration: 1, expectedPods: 3, currentHealthy: 3, desiredHealthy: 2, disruptionsAllowed: 1}

  - <<: *pod
    metadata:
      name: builder-0
      namespace: shop
      creationTimestamp: *created
      ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: builder, uid: builder, controller: true}]
    spec:
      nodeName: arm-1
      nodeSelector: {kubernetes.io/arch: arm64}
      containers: [{name: builder, image: builder, resources: {requests: {cpu: "1800m", memory: 4Gi}}}]

  - <<: *pod
    metadata:
      name: nightly-report
      namespace: data
      creationTimestamp: *created
      annotations: {ebbtide.dev/do-not-disrupt: "true"}
      ownerReferences: [{apiVersion: batch/v1, kind: Job, name: nightly, uid: nightly, controller: true}]
    spec:
      nodeName: batch-1
      containers: [{name: report, image: report, resources: {requests: {cpu: "1", memory: 2Gi}}}]

# Not run: nothing in kvpush has been tried on EKS. eksctl's own device plugins have the wrong settings for these
# nodes, so leave them out, and install the charts as docs/install.md does:
#   eksctl create cluster -f eksctl.yaml --install-nvidia-plugin=false
#   kubectl delete -n kube-system daemonset aws-efa-k8s-device-plugin --ignore-not-found
# Before eksctl 0.204, that name ends in -daemonset.
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata: {name: kvpush, region: us-west-2, version: "1.35"}
availabilityZones: [us-west-2a, us-west-2b]
autoModeConfig: {enabled: false}  # its nodes run Bottlerocket, which does not align GPUs and EFAs
addons:
  - name: eks-pod-identity-agent
  - name: vpc-cni
    configurationValues: '{"enableNetworkPolicy": "true"}'  # or the engines' NetworkPolicy does nothing
managedNodeGroups:
  - name: system  # the operator and the routers
    instanceType: m7i.xlarge
    desiredCapacity: 2
    disablePodIMDS: true  # or any pod could take the node's role, and call Kubernetes as the node
  - name: p5en
    instanceType: p5en.48xlarge
    amiFamily: AmazonLinux2023  # the only AMI on which a pod's GPUs and EFAs are aligned
    availabilityZones: [us-west-2a]  # your reservation's; EFA does not cross zones
    desiredCapacity: 2
    privateNetworking: true
    disablePodIMDS: true
    volumeSize: 200  # GiB
    # Puts images and downloaded weights on the local NVMe disks. The root disk writes only 125 MiB a second.
    overrideBootstrapCommand: |
      apiVersion: node.eks.aws/v1alpha1
      kind: NodeConfig
      spec:
        instance:
          localStorage: {strategy: RAID0}
    # The Cluster Autoscaler cannot grow a group from zero for resources that it has not been told of.
    propagateASGTags: true
    tags:
      k8s.io/cluster-autoscaler/node-template/resources/vpc.amazonaws.com/efa: "16"
      k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage: 25Ti
    # Attaches every EFA interface. It also makes a cluster placement group, unless the nodes use a reservation. From
    # Kubernetes 1.33 it adds no security group: EFA relies on the cluster's own, which allows all traffic within itself.
    efaEnabled: true
    taints: [{key: nvidia.com/gpu, value: "true", effect: NoSchedule}]
    # An update gives each node 15 minutes to drain, which may be too few: see "Draining" in docs/operations.md.
    # For a Capacity Block:
    # instanceMarketOptions: {marketType: capacity-block}
    # capacityReservation: {capacityReservationTarget: {capacityReservationID: cr-...}}

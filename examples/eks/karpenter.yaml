# For Karpenter 1.11 or newer. Not run: nothing in kvpush has been tried on EKS. First make the placement group, and a
# security group that allows all traffic to and from itself. A rule for 0.0.0.0/0 is probably no substitute (unverified).
#   aws ec2 create-placement-group --group-name kvpush --strategy cluster
#   group=$(aws ec2 create-security-group --group-name kvpush-efa --description EFA --vpc-id VPC --output text --query GroupId)
#   for way in ingress egress; do
#     aws ec2 authorize-security-group-$way --group-id $group --ip-permissions "IpProtocol=-1,UserIdGroupPairs=[{GroupId=$group}]"
#   done
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata:
  name: p5en
spec:
  # Karpenter attaches the EFA interfaces because the pending engines ask for them.
  role: KarpenterNodeRole-kvpush
  amiSelectorTerms: [{alias: al2023@latest}]  # pin a version, or each new AMI replaces your nodes
  subnetSelectorTerms: [{tags: {karpenter.sh/discovery: kvpush}}]
  securityGroupSelectorTerms:
    - tags: {karpenter.sh/discovery: kvpush}
    - name: kvpush-efa
  placementGroupSelector: {name: kvpush}
  instanceStorePolicy: RAID0  # the image and downloaded weights go on local NVMe
  # For reserved capacity. Leave the placement group out unless the reservation was made in it.
  # capacityReservationSelectorTerms: [{id: cr-...}]
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: p5en
spec:
  limits: {nvidia.com/gpu: 16}
  # Set these in a pool of your own too. By default Karpenter moves engines as soon as they would fit on fewer nodes.
  disruption:
    consolidationPolicy: WhenEmpty
    consolidateAfter: 30m  # a rollout leaves a node empty for a moment
    budgets: [{nodes: "1"}]
  template:
    spec:
      # By default nodes that were launched together expire together, after 720 h, and wait for no replacement.
      expireAfter: Never
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: p5en}
      taints: [{key: nvidia.com/gpu, value: "true", effect: NoSchedule}]
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [p5en.48xlarge]}
        - {key: topology.kubernetes.io/zone, operator: In, values: [us-west-2a]}
        # With a reservation, change this to [reserved]. A Capacity Block is drained 40 minutes before its end, and with
        # on-demand in the list, Karpenter would then buy new nodes at the full price.
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}

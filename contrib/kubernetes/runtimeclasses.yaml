# The overhead is what a sandbox needs besides its containers. Set it for the
# backend that the class's profile gives.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: bulkhead
handler: bulkhead
overhead:
  podFixed:
    memory: 64Mi
    cpu: 50m
---
# After bulkhead install --class vm, with a rule that gives
# runtime = "io.containerd.bulkhead-vm.v1" a profile with Firecracker.
# It covers pods of up to 1Gi. Add a thirty-second of the memory above that.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: bulkhead-vm
handler: bulkhead-vm
overhead:
  podFixed:
    memory: 320Mi
    cpu: 100m

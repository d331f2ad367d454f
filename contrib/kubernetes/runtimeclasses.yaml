# A RuntimeClass's overhead is what a sandbox needs in addition to its containers.
# Adjust it to the backend that the class's profile selects.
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
# This class needs `bulkhead install --class vm` on each node, and a policy rule that matches
# runtime = "io.containerd.bulkhead-vm.v1" and assigns a profile with Firecracker.
# The overhead is enough for pods with up to 1Gi of memory. Add 1/32 of any memory above that.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: bulkhead-vm
handler: bulkhead-vm
overhead:
  podFixed:
    memory: 320Mi
    cpu: 100m

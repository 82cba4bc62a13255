image: example.com/csi-driver:1.0

# Any value of the outrigger chart. The container's flags and the rules follow them.
outrigger:
  embedded: true
  driver:
    name: csi.example.com
  # The user of the driver's container, which owns the socket.
  securityContext:
    runAsUser: 65532
  provisioner:
    snapshots: false
    extraCreateMetadata: true

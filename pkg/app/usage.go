package app

// usage comes before the flags in --help, and `make generate` copies it to docs/flags.md.
const usage = `Outrigger provisions, attaches, resizes, snapshots and deletes the volumes of a CSI driver.

Usage: outrigger [flags]

It takes the flags of upstream's sidecars, with one dash or two, so a manifest keeps its arguments.
A bad value ends the start with one line that names the flag.

Each job is a role, and --controllers chooses them. A flag of the resizer or the snapshotter without that role is
an error. A role that you did not list by name is off if the driver does not need it and its permissions are missing.
Under --node-deployment, the attacher and the resizer are off.

A flag that several roles have, such as --timeout, sets them all. With a role's name in front, as in
--attacher-timeout, it sets one, whatever the order. Unset, each role has upstream's default.

The journal is the ConfigMap in which Outrigger saves each request before it calls the driver, so that a crash
leaks nothing. A saved request is a record.

Run under the name of one of upstream's sidecars, such as csi-provisioner, it does only that one's job, unless
--controllers says otherwise. It then ignores, with a warning, an unknown feature gate, and an unknown flag that is
false or only tunes: a timeout, interval, qps, burst, threads or workers, or one of logs, metrics or tracing. It
refuses any other flag, a likely typing mistake, and any flag, or gate that is on, whose name speaks of deleting,
retaining or protecting. Under its own name it refuses all that it does not know.

What upstream has removed is ignored with one warning: --provisioner, --connection-timeout, --leader-election-type,
--leader-election-identity, --enable-volume-group-snapshots, klog's --logtostderr family, and gates such as
HonorPVReclaimPolicy. --enable-leader-election and --csiTimeout act as their successors.

If the port of --http-endpoint or --liveness-endpoint is taken, it works on, and binds the port when that is free.

It reads these variables:

- POD_NAMESPACE: the namespace of the journal and the Leases. Otherwise it is the service account's, or else
  the kubeconfig's for the journal and "default" for the Leases.
- NODE_NAME: the node, for --node-deployment.
- NAMESPACE, POD_NAME: where the objects of --enable-capacity go, and who owns them. Otherwise they are in the
  journal's namespace, and have no owner.
- KUBECONFIG: beats --kubeconfig, as it does for upstream's provisioner.
- GOMEMLIMIT, GOGC, GOMAXPROCS: Go's own. Unset, the memory limit is 80% of the container's, GOGC is 50, and
  one thread runs Go code.

`

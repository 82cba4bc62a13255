package doctor

// A Finding has one of these codes. `make generate` copies the list to docs/plugin.md, and fails if it is not complete.
//
//   - BesideCSISidecars: Outrigger stands by, because upstream's `csi-sidecars` runs for the same driver.
//   - BothSidecars: Upstream's container and Outrigger both run one role.
//   - ClassKeyIgnored: A class has a `csi-outrigger.io/` key, and upstream's provisioner runs and ignores it. Or it has
//     mutable keys, which do not follow their labels because Outrigger is not the resizer.
//   - ClassKeyMistyped: A class has a wrong `csi-outrigger.io/` key or value.
//   - GroupCRDsTooOld: The cluster serves group snapshots only as `v1beta1`, which Outrigger does not read.
//   - JournalOff: The sidecar has `--journal=off`, so a crash can leak a volume.
//   - LeasesInTwoNamespaces: Two processes can do one role's work at once, because their Leases are in different namespaces.
//   - MissingPermission: An RBAC rule is missing. The finding says what that costs: a feature, or a whole role.
//   - NoElection: Two processes can do one role's work at once, because one has no leader election.
//   - OverlapInRollout: An old and a new pod would not compete for one Lease. Only `migrate --check` finds this.
//   - PolicyMissing: `delete-after` is in use, and no admission policy keeps upstream from coming back. It is asked for if
//     the controller belongs to a Helm release, has an owner or a `managed-by` label, or runs a stand-in image, but not for
//     Outrigger's own chart. For a DaemonSet, or on a cluster that does not serve such policies, it is only a note.
//   - PolicyNotInEffect: A pod that is older than the admission policy still runs upstream's sidecars.
//   - Rival: Outrigger saw another process provision or delete a volume.
//   - SharedStorage: A class has no `recover` key, and a parameter suggests that its volumes share storage without telling
//     where, as a placeholder does. Find out from the driver's documentation whether they can. If so, use the policy Retain
//     and set `csi-outrigger.io/recover` to `retain`. Set it to `delete` only if they never do.
//   - SnapshotCRDsMissing: A snapshotter runs without the snapshot CRDs.
//   - WideGrant: A migration gave Outrigger all ConfigMaps of its namespace.

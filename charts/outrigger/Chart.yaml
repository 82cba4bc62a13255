apiVersion: v2
name: outrigger
description: Runs a CSI driver's controller plugin with Outrigger, one sidecar that provisions and attaches.
type: application
version: 0.1.0
appVersion: v0.1.0
home: https://github.com/csi-outrigger/outrigger
keywords: [csi, storage, provisioner, attacher]

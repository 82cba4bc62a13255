apiVersion: v2
name: example-driver
description: An example of a driver's own chart that takes Outrigger's container and rules from named templates.
type: application
version: 0.1.0
dependencies:
  - name: outrigger
    version: ">=0.1.0"
    repository: file://../outrigger

version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocognit
    - gocyclo
    - lll
    - misspell
    - nolintlint
    - unconvert
    - usestdlibvars
  settings:
    gocognit:
      min-complexity: 20
    gocyclo:
      min-complexity: 20
    lll:
      line-length: 140
      tab-width: 1
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # The layers, from the bottom up.
      rules:
        1-pure-packages:
          list-mode: lax
          files: ["**/pkg/internal/place/**", "**/pkg/internal/mark/**", "**/pkg/internal/sharing/**", "**/pkg/internal/syncx/**", "**/pkg/internal/topology/**", "**/pkg/internal/translate/**", "**/pkg/wellknown/**"]
          allow:
            - github.com/csi-outrigger/outrigger/pkg/wellknown
            - github.com/csi-outrigger/outrigger/pkg/internal/place
            - github.com/csi-outrigger/outrigger/pkg/internal/sharing
            - github.com/csi-outrigger/outrigger/pkg/internal/mark
            - github.com/csi-outrigger/outrigger/pkg/internal/topology
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg, desc: "imports run downwards"}
            - {pkg: k8s.io/client-go, desc: "these packages do no I/O"}
        2-kubernetes-packages:
          list-mode: lax
          files: ["**/pkg/internal/queue/**", "**/pkg/internal/cache/**", "**/pkg/internal/cluster/**", "**/pkg/internal/journal/**", "**/pkg/internal/findings/**", "**/pkg/internal/leader/**", "!**/clustertest/**"]
          allow:
            - github.com/csi-outrigger/outrigger/pkg/wellknown
            - github.com/csi-outrigger/outrigger/pkg/internal/place
            - github.com/csi-outrigger/outrigger/pkg/internal/mark
            - github.com/csi-outrigger/outrigger/pkg/internal/syncx
            - github.com/csi-outrigger/outrigger/pkg/internal/queue
            - github.com/csi-outrigger/outrigger/pkg/internal/cache
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg, desc: "imports run downwards"}
            - {pkg: github.com/container-storage-interface/spec, desc: "these packages speak Kubernetes only"}
        2-the-driver:
          list-mode: lax
          files: ["**/pkg/internal/driver/**"]
          allow:
            - github.com/csi-outrigger/outrigger/pkg/internal/syncx
            - github.com/csi-outrigger/outrigger/pkg/internal/queue
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg, desc: "imports run downwards"}
            - {pkg: k8s.io/client-go, desc: "this package speaks CSI only"}
        3-what-roles-share:
          list-mode: lax
          files: ["**/pkg/internal/call/**", "**/pkg/internal/report/**", "**/pkg/internal/inuse/**", "**/pkg/internal/role/**"]
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller, desc: "imports run downwards"}
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/roles, desc: "imports run downwards"}
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/plugin, desc: "imports run downwards"}
            - {pkg: github.com/csi-outrigger/outrigger/pkg/app, desc: "imports run downwards"}
        4-roles:
          list-mode: lax
          files: ["**/pkg/internal/controller/**"]
          allow:
            - github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/
            - github.com/csi-outrigger/outrigger/pkg/internal/controller/attach/
            - github.com/csi-outrigger/outrigger/pkg/internal/controller/resize/
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller, desc: "roles never import each other"}
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/roles, desc: "imports run downwards"}
            - {pkg: github.com/csi-outrigger/outrigger/pkg/app, desc: "imports run downwards"}
        4-parts-of-the-provisioner:
          list-mode: lax
          files: ["$all", "!**/controller/provision/**"]
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/, desc: "they are its own"}
        4-parts-of-the-attacher:
          list-mode: lax
          files: ["$all", "!**/controller/attach/**"]
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller/attach/, desc: "they are its own"}
        4-parts-of-the-resizer:
          list-mode: lax
          files: ["$all", "!**/controller/resize/**"]
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller/resize/, desc: "they are its own"}
        4-the-provisioner-library:
          list-mode: lax
          files: ["$all", "!**/controller/provision/library/**"]
          deny:
            - {pkg: sigs.k8s.io/sig-storage-lib-external-provisioner, desc: "it is behind its adapter"}
        5-programs:
          list-mode: lax
          files: ["**/pkg/app/**", "**/pkg/plugin/**", "**/pkg/internal/plugin/**"]
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller, desc: "they know a role by its Spec alone"}
        5-the-sidecar:
          list-mode: lax
          files: ["**/cmd/outrigger/**", "**/pkg/app/**", "**/pkg/internal/controller/**", "**/pkg/internal/roles/**"]
          deny:
            - {pkg: github.com/csi-outrigger/outrigger/pkg/plugin, desc: "it does not link the plugin"}
            - {pkg: github.com/csi-outrigger/outrigger/pkg/internal/plugin, desc: "it does not link the plugin"}
            - {pkg: k8s.io/cli-runtime, desc: "it does not link the plugin"}
  exclusions:
    presets:
      - std-error-handling

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable:
    - gofmt

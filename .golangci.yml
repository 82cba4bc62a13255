version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - unconvert
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        controllers-are-independent:
          files: ["**/pkg/internal/**", "!$test"]
          deny:
            - pkg: github.com/csi-outrigger/outrigger/pkg/internal/controller
              desc: only pkg/app wires controllers; they never import each other
            - pkg: github.com/csi-outrigger/outrigger/pkg/app
              desc: imports run downwards
        sidecar-does-not-link-the-plugin:
          files: ["**/cmd/outrigger/**", "**/pkg/app/**", "**/pkg/internal/controller/**"]
          deny:
            - pkg: github.com/csi-outrigger/outrigger/pkg/plugin
              desc: the sidecar does not link the plugin
            - pkg: k8s.io/cli-runtime
              desc: the sidecar does not link the plugin
        driver-knows-no-kubernetes:
          files: ["**/pkg/internal/driver/**"]
          deny:
            - pkg: k8s.io/client-go
              desc: the driver package speaks CSI only
        cluster-knows-no-csi:
          files: ["**/pkg/internal/cluster/**", "**/pkg/internal/queue/**", "**/pkg/internal/journal/**", "**/pkg/internal/leader/**"]
          deny:
            - pkg: github.com/container-storage-interface/spec
              desc: these packages speak Kubernetes only
            - pkg: github.com/csi-outrigger/outrigger/pkg/internal/driver
              desc: imports run downwards
        pure-packages-do-no-io:
          files: ["**/pkg/internal/translate/**", "**/pkg/internal/topology/**"]
          deny:
            - pkg: k8s.io/client-go
              desc: these packages are pure
            - pkg: github.com/csi-outrigger/outrigger/pkg/internal/cluster
              desc: these packages are pure
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

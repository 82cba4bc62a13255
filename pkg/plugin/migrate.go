package plugin

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/policy"
)

var releaseVersion = regexp.MustCompile(`^v?\d+\.\d+\.\d+(-(alpha|beta|rc)[.\d]*)?$`)

// registry is set by the linker in a release.
var registry = "ghcr.io/csi-outrigger"

// defaultImage has the plugin's version, if that is a release's: no other has an image.
func defaultImage(version string) string {
	return registry + "/outrigger:" + cmp.Or(releaseVersion.FindString(version), "latest")
}

const sidecarChoices = "all, or any of provisioner, attacher, resizer, snapshotter, healthmonitor, livenessprobe (default: the first two)"

// migration is one run of migrate.
type migration struct {
	migrate.Options
	file    string
	inPlace bool
	// asPolicy prints an admission policy, and isCheck a comparison with the cluster, in place of the result.
	asPolicy, isCheck bool
}

func (s *session) migrateCommand() *cobra.Command {
	m := &migration{file: "-"}
	cmd := &cobra.Command{
		Use:   "migrate [-f FILE]",
		Short: "Rewrite a driver's manifests to run Outrigger",
		Long:  migrateHelp,
		Example: `  kubectl outrigger migrate -f controller.yaml | diff controller.yaml -
  helm get manifest my-driver -n storage | kubectl outrigger migrate -n storage --check
  helm get manifest my-driver -n storage | kubectl outrigger migrate -n storage --output=policy | kubectl apply -f -
  kubectl kustomize base | kubectl outrigger migrate --output=patch > outrigger/kustomization.yaml`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return fmt.Errorf("migrate takes no argument; to read a file, use -f %s", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			m.Namespace = s.offlineNamespace()
			return m.run(cmd, s)
		},
	}
	m.bind(cmd.Flags(), s.version)
	return cmd
}

// offlineNamespace needs no kubeconfig, so a missing or broken one only loses its namespace. Helm tells a plugin the release's.
func (s *session) offlineNamespace() string {
	namespace, _, _ := s.kube.ToRawKubeConfigLoader().Namespace()
	return cmp.Or(*s.kube.Namespace, os.Getenv("HELM_NAMESPACE"), namespace, "default")
}

func (m *migration) bind(flags *pflag.FlagSet, version string) {
	flags.FuncP("filename", "f", "File with the manifests, in YAML or JSON (default: standard input)", func(name string) error {
		if m.file != "-" {
			return errors.New("migrate reads one file at a time")
		}
		m.file = name
		return nil
	})
	const outputs = "What to print: manifests, patch for a Kustomize component, or policy for an admission policy (default: manifests)"
	flags.FuncP("output", "o", outputs, func(value string) error {
		m.AsPatch, m.asPolicy = value == "patch", value == "policy"
		if !m.AsPatch && !m.asPolicy && value != "manifests" {
			return errors.New("use policy, manifests or patch")
		}
		return nil
	})
	flags.BoolVar(&m.isCheck, "check", false, "Compare the result with the live cluster instead of printing it")
	flags.BoolVarP(&m.inPlace, "in-place", "i", false, "Rewrite the file instead of printing it")
	flags.StringSliceVar(&m.Controllers, "controllers", nil, "The sidecars to replace: "+sidecarChoices)
	flags.StringVar(&m.Image, "image", defaultImage(version), "Outrigger's image")
	flags.StringVar(&m.Driver, "driver", "", "The driver's name, or several with commas, if the manifests do not tell it")
	flags.StringSliceVar(&m.FromVersions, "from-version", nil,
		"Upstream's releases, if the images do not tell them, as provisioner=v4.0.1,attacher=v3.5.0; a version alone is the provisioner's")
	flags.StringArrayVar(&m.Args, "arg", nil, "A flag to add to Outrigger's, as --arg=--audit-interval=1h; repeat it for more")
	flags.BoolVar(&m.Monitoring, "monitoring", false, "Add a metrics port, a PodMonitor and the alerts, for the Prometheus Operator")
	flags.StringToStringVar(&m.MonitoringLabels, "monitoring-labels", nil,
		"Labels by which your Prometheus selects the PodMonitor and the alerts, as release=prometheus")
	flags.BoolVar(&m.NodePlugins, "node-plugins", false, "Also replace a node plugin's livenessprobe, which restarts it on every node")
}

func (m *migration) validate(flags *pflag.FlagSet) error {
	switch {
	case m.inPlace && m.file == "-":
		return errors.New("--in-place needs a file: use -f FILE")
	case m.inPlace && m.AsPatch:
		return errors.New("--in-place would overwrite the manifests with their patch; drop one of it and --output=patch")
	case m.isCheck && (m.inPlace || m.AsPatch || m.asPolicy):
		return errors.New("--check compares the migrated manifests and writes nothing; drop --in-place and --output")
	case m.Image == "":
		return errors.New("--image is empty")
	}
	for _, name := range []string{"in-place", "from-version", "arg", "monitoring", "monitoring-labels", "node-plugins"} {
		if m.asPolicy && flags.Changed(name) {
			return fmt.Errorf("--output=policy only swaps the images of a controller's sidecars; drop --%s", name)
		}
	}
	return nil
}

func (m *migration) run(cmd *cobra.Command, s *session) error {
	if err := m.validate(cmd.Flags()); err != nil {
		return err
	}
	input, err := readInput(m.file, cmd.InOrStdin())
	if err != nil {
		return err
	}
	produce := migrate.Rewrite
	if m.asPolicy {
		produce = policy.Print
	}
	result, err := produce(input, m.Options)
	if err != nil {
		return err
	}
	for _, note := range result.Notes {
		tell(cmd, note)
	}
	switch {
	case m.isCheck:
		err = s.check(cmd, result.Output, m.Namespace, m.Image)
	case !m.inPlace:
		_, err = cmd.OutOrStdout().Write(result.Output)
	case !bytes.Equal(input, result.Output):
		err = replaceFile(m.file, result.Output)
	}
	// These come last, where a terminal still shows them.
	for _, warning := range result.Warnings {
		fmt.Fprintf(cmd.ErrOrStderr(), "\nWARNING: %s\n", printable(warning))
	}
	return err
}

func readInput(name string, in io.Reader) ([]byte, error) {
	if name != "-" {
		f, err := os.Open(name)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		in = f
	}
	if f, ok := in.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.IsDir() {
			return nil, fmt.Errorf("%s is a directory; name one file, or pipe `kubectl kustomize %[1]s` into this command", name)
		} else if err == nil && info.Mode()&os.ModeCharDevice != 0 {
			return nil, errors.New("no input: use -f FILE, or pipe manifests into this command")
		}
	}
	return io.ReadAll(io.LimitReader(in, manifest.MaxSize+1))
}

// replaceFile swaps a file's content in one step, so that a full disk cannot leave half of it.
func replaceFile(name string, data []byte) error {
	name, err := filepath.EvalSymlinks(name)
	if err != nil {
		return err
	}
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	temp, err := os.CreateTemp(filepath.Dir(name), ".outrigger-*")
	if err != nil {
		return err
	}
	defer os.Remove(temp.Name())
	_, err = temp.Write(data)
	if err := errors.Join(err, temp.Chmod(info.Mode()), temp.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", name, err)
	}
	return os.Rename(temp.Name(), name)
}

func (s *session) rbacCommand() *cobra.Command {
	var opts migrate.Options
	var account, file string
	cmd := &cobra.Command{
		Use:     "rbac --driver NAME --service-account NAME",
		Short:   "Print the permissions that Outrigger uses",
		Long:    rbacHelp,
		Example: "  kubectl outrigger rbac --driver csi.example.com -n storage --service-account csi-controller | kubectl apply -f -",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case opts.Driver == "":
				return errors.New("name the driver with --driver")
			case account == "":
				return errors.New("name the service account of the driver's controller pod with --service-account")
			}
			opts.Namespace = s.offlineNamespace()
			var present []byte
			if file != "" {
				var err error
				if present, err = readInput(file, cmd.InOrStdin()); err != nil {
					return err
				}
			}
			text, err := migrate.Permissions(account, present, opts)
			if err == nil {
				_, err = cmd.OutOrStdout().Write(text)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&opts.Driver, "driver", "", "The driver's name")
	cmd.Flags().StringVar(&account, "service-account", "", "The service account of the driver's controller pod, in the namespace of -n")
	cmd.Flags().StringSliceVar(&opts.Controllers, "controllers", nil, "The sidecars that Outrigger stands in for: "+sidecarChoices)
	cmd.Flags().StringArrayVar(&opts.Args, "arg", nil, "A flag of Outrigger's that needs permissions, as --arg=--audit-interval=1h")
	cmd.Flags().StringVarP(&file, "filename", "f", "", "File with the roles and bindings that the account has, or - for standard input")
	return cmd
}

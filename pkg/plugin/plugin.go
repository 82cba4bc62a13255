// Package plugin is `kubectl outrigger`.
package plugin

import (
	"context"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // logs in as kubectl does
	"k8s.io/client-go/rest"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
)

// Exit codes.
const (
	exitOK      = 0
	exitFailed  = 1
	exitStuck   = 2
	exitWaiting = 3
)

// session is what the commands of one run share.
type session struct {
	version string
	kube    *genericclioptions.ConfigFlags
	// exit is the code of a command that did its job.
	exit int
}

func newSession(version string) *session {
	return &session{version: version, kube: genericclioptions.NewConfigFlags(true), exit: exitOK}
}

// Commands returns the root of the plugin's commands, for their help.
func Commands() *cobra.Command { return newSession("").rootCommand() }

func (s *session) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "kubectl-outrigger",
		Short:         "Explain stuck volumes, restore deleted claims and move a CSI driver to Outrigger",
		Long:          rootHelp,
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl outrigger"},
		Version:       s.version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	s.kube.AddFlags(root.PersistentFlags())
	s.completeFlags(root)
	root.AddCommand(s.explainCommand(), s.statusCommand(), s.restoreCommand(), s.trashCommand(), s.auditCommand(), s.adoptCommand(),
		s.dismissCommand(), s.migrateCommand(), s.doctorCommand(), s.rbacCommand())
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	})
	return root
}

// Run runs the plugin with a command line, the program's name first, and returns its exit code.
func Run(ctx context.Context, version string, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	s := newSession(version)
	root := s.rootCommand()
	// kubectl completes a plugin's arguments by running kubectl_complete-<plugin>.
	if strings.HasPrefix(filepath.Base(args[0]), "kubectl_complete-") {
		args = append([]string{args[0], cobra.ShellCompRequestCmd}, args[1:]...)
	}
	root.SetArgs(args[1:])
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	if err := root.ExecuteContext(ctx); err != nil {
		for line := range strings.SplitSeq("error: "+err.Error(), "\n") {
			tell(root, line)
		}
		return exitFailed
	}
	return s.exit
}

func (s *session) config() (*rest.Config, error) {
	config, err := s.kube.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	// Few requests go at a time, so a rate limit would only add waiting.
	config.QPS = -1
	config.UserAgent = "kubectl-outrigger/" + s.version
	config.WarningHandler = rest.NoWarnings{}
	return config, nil
}

// connect returns a client, and the namespace of -n or else the kubeconfig's.
func (s *session) connect() (kubernetes.Interface, string, error) {
	config, err := s.config()
	if err != nil {
		return nil, "", err
	}
	namespace, _, err := s.kube.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return nil, "", err
	}
	client, err := kubernetes.NewForConfig(config)
	return client, namespace, err
}

func (s *session) survey() (*survey.Survey, error) {
	config, err := s.config()
	if err != nil {
		return nil, err
	}
	return survey.New(config)
}

// complete offers the candidates that start with what was typed. A cluster that does not answer offers none.
func (s *session) complete(
	cmd *cobra.Command,
	typed string,
	candidates func(context.Context, *survey.Survey) ([]string, error),
) ([]string, cobra.ShellCompDirective) {
	ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
	defer cancel()
	cluster, err := s.survey()
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	all, err := candidates(ctx, cluster)
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	return slices.DeleteFunc(all, func(c string) bool { return !strings.HasPrefix(c, typed) }), cobra.ShellCompDirectiveNoFileComp
}

func (s *session) completeNames(
	cmd *cobra.Command,
	kind diagnose.Kind,
	namespace, prefix, typed string,
) ([]string, cobra.ShellCompDirective) {
	return s.complete(cmd, typed, func(ctx context.Context, cluster *survey.Survey) ([]string, error) {
		refs, err := cluster.Names(ctx, kind, namespace, "")
		var names []string
		for _, ref := range refs {
			names = append(names, prefix+ref.Name)
		}
		return names, err
	})
}

func (s *session) completeTarget(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	word, _, hasKind := strings.Cut(typed, "/")
	prefix := word + "/"
	if len(args) == 1 {
		word, prefix = args[0], ""
	} else if len(args) == 0 && !hasKind {
		kinds := slices.DeleteFunc([]string{"deployment/", "pod/", "pv/", "pvc/", "statefulset/", "volumesnapshot/"},
			func(k string) bool { return !strings.HasPrefix(k, typed) })
		return kinds, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
	}
	kind := kindOf(word)
	namespace, _, err := s.kube.ToRawKubeConfigLoader().Namespace()
	if kind == "" || len(args) > 1 || err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	if everywhere, _ := cmd.Flags().GetBool("all-namespaces"); everywhere || kind == diagnose.Volumes {
		namespace = ""
	}
	return s.completeNames(cmd, kind, namespace, prefix, typed)
}

func (s *session) completeTrash(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return s.complete(cmd, typed, func(ctx context.Context, cluster *survey.Survey) ([]string, error) {
		volumes, err := cluster.Trash(ctx)
		var names []string
		for _, pv := range volumes {
			names = append(names, cobra.CompletionWithDesc(pv.Name, printable(pv.Spec.ClaimRef.Namespace+"/"+pv.Spec.ClaimRef.Name)))
		}
		return names, err
	})
}

func (s *session) completeDriver(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return s.completeNames(cmd, diagnose.CSIDrivers, "", "", typed)
}

func (s *session) completeFlags(root *cobra.Command) {
	// These fail only for a flag that does not exist.
	_ = root.RegisterFlagCompletionFunc("namespace", func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		return s.completeNames(cmd, "namespaces", "", "", typed)
	})
	_ = root.RegisterFlagCompletionFunc("context", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		config, err := s.kube.ToRawKubeConfigLoader().RawConfig()
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
	})
}

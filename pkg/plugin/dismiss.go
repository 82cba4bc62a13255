package plugin

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/dismiss"
)

func (s *session) dismissCommand() *cobra.Command {
	var yes bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use: "dismiss NAME", Short: "Give up a volume, a detach or a snapshot that Outrigger keeps asking the driver about",
		Long:    dismissHelp,
		Example: "  kubectl outrigger dismiss pvc-e643b82a-2fa3-4011-94db-1b627e2ce723",
		Args:    cobra.ExactArgs(1), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			finder, err := s.finder()
			if err != nil {
				return err
			}
			doubt, err := finder.Find(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			if !yes {
				if err := confirm(cmd, printable(doubt.Risk)+" Give it up?"); err != nil {
					return err
				}
			}
			if err := retry.RetryOnConflict(retry.DefaultRetry, func() error { return doubt.Ask(cmd.Context()) }); err != nil {
				return err
			}
			return s.awaitDismissed(cmd, doubt, printable(args[0]), timeout)
		},
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "Do not ask")
	cmd.Flags().DurationVar(&timeout, "timeout", 90*time.Second, "How long to wait for the sidecar")
	return cmd
}

func (s *session) finder() (dismiss.Finder, error) {
	client, _, err := s.connect()
	if err != nil {
		return dismiss.Finder{}, err
	}
	config, err := s.config()
	if err != nil {
		return dismiss.Finder{}, err
	}
	anyResource, err := dynamic.NewForConfig(config)
	return dismiss.Finder{Client: client, Dynamic: anyResource}, err
}

func (s *session) awaitDismissed(cmd *cobra.Command, doubt *dismiss.Doubt, name string, timeout time.Duration) error {
	switch err := wait.PollUntilContextTimeout(cmd.Context(), time.Second/2, timeout, true, doubt.IsOver); {
	case wait.Interrupted(err):
		s.exit = exitWaiting
		fmt.Fprintf(cmd.OutOrStdout(), "%s is given up as soon as its sidecar is at work. To see that one: kubectl outrigger status\n", name)
	case err != nil:
		return err
	default:
		fmt.Fprintf(cmd.OutOrStdout(), "%s is given up. Look for it in the backend: a Warning says what may be left there.\n", name)
	}
	return nil
}

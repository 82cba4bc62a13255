package plugin

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/snapshottrash"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

func (s *session) trashCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "trash",
		Short: "List the deleted volumes and snapshots that are still kept, and change their deadlines",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(s.trashListCommand(), s.trashKeepCommand(), s.trashExtendCommand(), s.trashPurgeCommand())
	return cmd
}

// volumeOrClaim reads pvc/NAME, pv/NAME or a PV's bare name. It leaves the namespace to the caller.
func volumeOrClaim(args []string) (diagnose.Ref, error) {
	target, err := parseTarget(args)
	if err != nil {
		target, err = parseTarget(append([]string{"pv"}, args...))
	}
	if err != nil || target.Kind != diagnose.Volumes && target.Kind != diagnose.Claims {
		return target, errors.New("name one PV, or a deleted claim as pvc/NAME, or volumesnapshot/NAME, or pass --all; " +
			"`kubectl outrigger trash list -A` shows them")
	}
	return target, nil
}

func (s *session) trashListCommand() *cobra.Command {
	var output format
	var everywhere, onlySnapshots bool
	cmd := &cobra.Command{
		Use: "list", Short: "List a namespace's deleted volumes and snapshots", Args: cobra.NoArgs,
		Long:    trashListHelp,
		Example: "  kubectl outrigger trash list -A",
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, namespace, err := s.connect()
			if err != nil {
				return err
			}
			empty := "The trash has no volume of namespace " + namespace + ". -A looks in all namespaces."
			if everywhere {
				namespace, empty = "", "The trash is empty."
			}
			if onlySnapshots {
				return s.listSnapshots(cmd, namespace, output)
			}
			pvs, err := trash.List(cmd.Context(), client, namespace)
			if err != nil {
				return err
			}
			index, err := survey.Places(cmd.Context(), client)
			if err != nil {
				return err
			}
			entries := entriesOf(pvs, index)
			if output != "" {
				return show(cmd.OutOrStdout(), output, entries, printTrash)
			}
			snapshots, err := s.snapshotsIn(cmd, namespace)
			return errors.Join(showTrash(cmd.OutOrStdout(), entries, snapshots, empty), unlessForbidden(cmd, err))
		},
	}
	output.addTo(cmd)
	cmd.Flags().BoolVarP(&everywhere, "all-namespaces", "A", false, "List those of every namespace")
	cmd.Flags().BoolVar(&onlySnapshots, "snapshots", false, "List only snapshots. Without it, -o lists only volumes")
	return cmd
}

// showTrash prints volumes and snapshots for people.
func showTrash(out io.Writer, volumes []trash.Entry, in snapshotSelection, empty string) error {
	return show(out, "", in.entries(), func(p *page, snapshots []snapshottrash.Entry) {
		switch {
		case len(volumes) == 0 && len(snapshots) == 0:
			p.row(empty)
		case len(volumes) == 0:
			printSnapshots(p, snapshots)
		case len(snapshots) == 0:
			printTrash(p, volumes)
		default:
			printTrash(p, volumes)
			p.row()
			printSnapshots(p, snapshots)
		}
	})
}

func entriesOf(pvs []*corev1.PersistentVolume, index *places.Index) []trash.Entry {
	entries := []trash.Entry{}
	for _, pv := range pvs {
		entry := trash.Describe(pv)
		entry.SharesWith = index.Sharers(pv)
		entries = append(entries, entry)
	}
	return entries
}

func printTrash(p *page, entries []trash.Entry) {
	p.row("NAMESPACE", "CLAIM", "VOLUME", "SIZE", "RELEASED", "KEPT UNTIL")
	for _, e := range entries {
		until := timestamp(e.DeleteAt)
		if e.Unprotected {
			until = "not protected yet: kubectl outrigger trash extend pv/" + e.Volume + " --by 1d"
		}
		p.row(e.Namespace, e.Claim, e.Volume, e.Size, timestamp(e.Released), until)
	}
	shared := slices.DeleteFunc(slices.Clone(entries), func(e trash.Entry) bool { return len(e.SharesWith) == 0 })
	if len(shared) == 0 {
		return
	}
	p.row()
	p.row("The trash cannot keep the old data of these apart from what other claims change in the same storage:")
	for _, e := range shared {
		p.row(fmt.Sprintf("  pv/%s shares it with %s", e.Volume, diagnose.ListVolumes(e.SharesWith)))
	}
}

// selection is the PVs and snapshots in the trash that a command line means.
type selection struct {
	client    kubernetes.Interface
	takes     trash.Takes
	pvs       []*corev1.PersistentVolume
	snapshots snapshotSelection
	isAll     bool
}

// apply changes each PV that it can, and returns those.
func (in selection) apply(cmd *cobra.Command, change trash.Change) (changed []*corev1.PersistentVolume, failed error) {
	for _, seen := range in.pvs {
		pv, err := trash.Apply(cmd.Context(), in.client, seen, in.takes, change)
		if err == nil {
			changed = append(changed, pv)
		}
		failed = errors.Join(failed, err)
	}
	return changed, failed
}

// trashEditCommand returns a command that works on a selection.
func (s *session) trashEditCommand(verb, short string, takes trash.Takes, run func(*cobra.Command, selection) error) *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use: verb + " (pvc/NAME | PV | volumesnapshot/NAME | --all)", Short: short, ValidArgsFunction: s.completeTrash,
		RunE: func(cmd *cobra.Command, args []string) error {
			selected, err := s.selectTrash(cmd, args, all, takes)
			if err != nil {
				return err
			}
			return run(cmd, selected)
		},
	}
	cmd.Flags().BoolVar(&all, "all", false, "Every volume and snapshot that the namespace has in the trash")
	return cmd
}

func (s *session) selectTrash(cmd *cobra.Command, args []string, all bool, takes trash.Takes) (selection, error) {
	target, err := volumeOrClaim(args)
	snapshot, isSnapshot := snapshotTarget(args)
	switch {
	case all && len(args) > 0:
		return selection{}, errors.New("--all takes no name")
	case !all && !isSnapshot && err != nil:
		return selection{}, err
	}
	client, namespace, err := s.connect()
	if err != nil {
		return selection{}, err
	}
	in := selection{client: client, takes: takes, isAll: all}
	if isSnapshot {
		in.snapshots, err = s.oneSnapshot(cmd, snapshot)
		return in, err
	}
	if !all {
		target.Namespace = namespace
		pv, err := trash.Find(cmd.Context(), client, target, takes)
		in.pvs = append(in.pvs, pv)
		return in, err
	}
	if in.pvs, err = trash.List(cmd.Context(), client, namespace); err != nil {
		return in, err
	}
	in.snapshots, err = s.snapshotsIn(cmd, namespace)
	if err = unlessForbidden(cmd, err); err == nil && in.isEmpty() {
		tell(cmd, "The trash has no volume of namespace "+namespace+".")
	}
	return in, err
}

func (in selection) isEmpty() bool { return len(in.pvs)+len(in.snapshots.contents) == 0 }

func (s *session) trashKeepCommand() *cobra.Command {
	cmd := s.trashEditCommand("keep", "Keep a volume or snapshot for good", trash.CanKeep, func(cmd *cobra.Command, in selection) error {
		kept, err := in.apply(cmd, trash.Keep)
		for _, pv := range kept {
			fmt.Fprintf(cmd.OutOrStdout(), "pv/%s is kept for good. To give it a claim again: kubectl outrigger restore %[1]s\n", pv.Name)
		}
		return errors.Join(err, in.snapshots.keep(cmd))
	})
	cmd.Long, cmd.Example = trashKeepHelp, "  kubectl outrigger trash keep pvc/data -n shop"
	return cmd
}

func (s *session) trashExtendCommand() *cobra.Command {
	var by time.Duration
	cmd := s.trashEditCommand("extend", "Move a deadline", cluster.IsTrashed, func(cmd *cobra.Command, in selection) error {
		extended, err := in.apply(cmd, trash.Extend(by))
		for _, pv := range extended {
			fmt.Fprintf(cmd.OutOrStdout(), "pv/%s is kept until %s.\n", pv.Name, timestamp(trash.Describe(pv).DeleteAt))
		}
		return errors.Join(err, in.snapshots.extend(cmd, by))
	})
	cmd.Long, cmd.Example = trashExtendHelp, "  kubectl outrigger trash extend pvc/data -n shop --by 7d"
	cmd.Flags().Func("by", "How much longer to keep it, such as 90m, 72h or 7d", func(value string) (err error) {
		by, err = translate.ParseDuration(value)
		return err
	})
	_ = cmd.MarkFlagRequired("by") // This fails only for a flag that does not exist.
	return cmd
}

func (s *session) trashPurgeCommand() *cobra.Command {
	var yes, onlySnapshots bool
	var timeout time.Duration
	cmd := s.trashEditCommand("purge", "Delete a volume or snapshot now", cluster.IsTrashed, func(cmd *cobra.Command, in selection) error {
		in, err := narrowPurge(cmd, in, yes, onlySnapshots)
		if err != nil {
			return err
		}
		index, err := survey.Places(cmd.Context(), in.client)
		if err != nil {
			return err
		}
		if !yes && !in.isEmpty() {
			if err := showTrash(cmd.ErrOrStderr(), entriesOf(in.pvs, index), in.snapshots, ""); err != nil {
				return err
			}
			if err := confirm(cmd, "Delete their data for good?"); err != nil {
				return err
			}
		}
		purged, failed := in.apply(cmd, trash.Purge)
		watcher := trash.Watcher{Volumes: in.client.CoreV1().PersistentVolumes(), Before: index}
		until := time.Now().Add(timeout)
		return errors.Join(failed, s.purgeSnapshots(cmd, in.snapshots, until), s.awaitPurged(cmd, watcher, purged, until))
	})
	cmd.Long, cmd.Example = trashPurgeHelp, "  kubectl outrigger trash purge pvc/data -n shop"
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "Do not ask")
	cmd.Flags().BoolVar(&onlySnapshots, "snapshots", false, "Purge only snapshots. Without it, --all --yes purges only volumes")
	cmd.Flags().DurationVar(&timeout, "timeout", 30*time.Second, "How long to wait for the deletion")
	return cmd
}

func (s *session) awaitPurged(cmd *cobra.Command, watcher trash.Watcher, purged []*corev1.PersistentVolume, until time.Time) error {
	for _, pv := range purged {
		outcome, err := watcher.Await(cmd.Context(), pv, until)
		if err != nil {
			return err
		}
		switch isKept := outcome.Fate != trash.Deleted && outcome.Fate != trash.Waiting; {
		case isKept:
			s.exit = exitStuck
		case outcome.Fate == trash.Waiting:
			s.noteWaiting()
		}
		fmt.Fprintf(cmd.OutOrStdout(), "pv/%s %s\n", pv.Name, printable(describeOutcome(pv.Name, outcome)))
	}
	return nil
}

func describeOutcome(volume string, outcome trash.Outcome) string {
	switch outcome.Fate {
	case trash.Deleted:
		return "is deleted."
	case trash.Spared:
		return "is kept for good, because another claim may share its storage."
	case trash.Superseded:
		return fmt.Sprintf("is kept, because pv/%s needs its storage. It is deleted after the last volume that does.", outcome.Other)
	case trash.Left:
		return fmt.Sprintf("is kept for good, because its storage may still hold the data of pv/%s, which is gone.", outcome.Other)
	case trash.Inherited:
		return fmt.Sprintf("is gone, but its data is kept, because pv/%s has the same storage.", outcome.Other)
	default:
		return "is due for deletion. To see what it waits for: kubectl outrigger explain pv/" + volume
	}
}

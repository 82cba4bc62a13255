package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/snapshottrash"
)

// This file is what the commands trash and restore do for snapshots.

// snapshotTarget reads volumesnapshot/NAME or volumesnapshotcontent/NAME. It leaves the namespace to the caller.
func snapshotTarget(args []string) (_ snapshottrash.Target, isSnapshot bool) {
	kind, name, _ := strings.Cut(strings.Join(args, "/"), "/")
	if slices.Contains([]string{"vsc", "volumesnapshotcontent", "volumesnapshotcontents"}, strings.ToLower(kind)) {
		return snapshottrash.Target{Content: name}, name != ""
	}
	return snapshottrash.Target{Snapshot: name}, name != "" && kindOf(kind) == diagnose.Snapshots
}

// snapshotTrash also returns the namespace of -n or else the kubeconfig's.
func (s *session) snapshotTrash() (snapshottrash.Trash, string, error) {
	config, err := s.config()
	if err != nil {
		return snapshottrash.Trash{}, "", err
	}
	namespace, _, err := s.kube.ToRawKubeConfigLoader().Namespace()
	if err != nil {
		return snapshottrash.Trash{}, "", err
	}
	client, err := snapshotclient.NewForConfig(config)
	return snapshottrash.Trash{Client: client}, namespace, err
}

// unlessForbidden lets someone who may see only volumes go on with those.
func unlessForbidden(cmd *cobra.Command, err error) error {
	if !apierrors.IsForbidden(err) {
		return err
	}
	tell(cmd, "Snapshots are left out, because you may not list volumesnapshotcontents.")
	return nil
}

// snapshotSelection is the contents in the trash that a command line means.
type snapshotSelection struct {
	trash    snapshottrash.Trash
	contents []*snapshottrash.Content
}

// snapshotsIn takes "" for all namespaces.
func (s *session) snapshotsIn(cmd *cobra.Command, namespace string) (in snapshotSelection, err error) {
	if in.trash, _, err = s.snapshotTrash(); err == nil {
		in.contents, err = in.trash.List(cmd.Context(), namespace)
	}
	return in, err
}

func (s *session) listSnapshots(cmd *cobra.Command, namespace string, output format) error {
	in, err := s.snapshotsIn(cmd, namespace)
	if err != nil {
		return err
	}
	return show(cmd.OutOrStdout(), output, in.entries(), printSnapshots)
}

func (s *session) oneSnapshot(cmd *cobra.Command, target snapshottrash.Target) (in snapshotSelection, err error) {
	if in.trash, target.Namespace, err = s.snapshotTrash(); err != nil {
		return in, err
	}
	found, err := in.trash.Find(cmd.Context(), target)
	in.contents = append(in.contents, found)
	return in, err
}

func (in snapshotSelection) entries() []snapshottrash.Entry {
	entries := []snapshottrash.Entry{}
	for _, c := range in.contents {
		entries = append(entries, snapshottrash.Describe(c))
	}
	return entries
}

func printSnapshots(p *page, entries []snapshottrash.Entry) {
	p.row("NAMESPACE", "SNAPSHOT", "CONTENT", "SIZE", "TAKEN", "KEPT UNTIL")
	for _, e := range entries {
		p.row(e.Namespace, e.Snapshot, e.Content, e.Size, timestamp(e.Taken), keptUntil(e))
	}
}

func keptUntil(e snapshottrash.Entry) string {
	switch e.State {
	case snapshottrash.Due:
		return "(waits for the sidecar)"
	case snapshottrash.Deleting:
		return "(being deleted)"
	case snapshottrash.Restoring:
		return "(restore not finished)"
	default:
		return timestamp(e.DeleteAt)
	}
}

// apply changes each content that it can, and returns those.
func (in snapshotSelection) apply(cmd *cobra.Command, change snapshottrash.Change) (changed []*snapshottrash.Content, failed error) {
	for _, seen := range in.contents {
		c, err := in.trash.Apply(cmd.Context(), seen, change)
		if err == nil {
			changed = append(changed, c)
		}
		failed = errors.Join(failed, err)
	}
	return changed, failed
}

func sayOfSnapshot(cmd *cobra.Command, c *snapshottrash.Content, words string) {
	fmt.Fprintln(cmd.OutOrStdout(), printable("volumesnapshot/"+c.Spec.VolumeSnapshotRef.Name+" "+words))
}

func (in snapshotSelection) keep(cmd *cobra.Command) error {
	kept, err := in.apply(cmd, snapshottrash.Keep)
	for _, c := range kept {
		sayOfSnapshot(cmd, c, "is kept for good. To use it again: kubectl outrigger restore volumesnapshotcontent/"+c.Name)
	}
	return err
}

func (in snapshotSelection) extend(cmd *cobra.Command, by time.Duration) error {
	extended, err := in.apply(cmd, snapshottrash.Extend(by))
	for _, c := range extended {
		sayOfSnapshot(cmd, c, "is kept until "+timestamp(snapshottrash.Describe(c).DeleteAt)+".")
	}
	return err
}

// narrowPurge keeps a script from destroying what its `trash list -o json` does not show.
func narrowPurge(cmd *cobra.Command, in selection, yes, onlySnapshots bool) (selection, error) {
	switch {
	case onlySnapshots && !in.isAll && len(in.pvs) > 0:
		return in, errors.New("--snapshots purges no volume; leave it out, or pass --all")
	case onlySnapshots:
		in.pvs = nil
	case in.isAll && yes && len(in.snapshots.contents) > 0:
		tell(cmd, fmt.Sprintf("Snapshots left in the trash: %d. `trash list --snapshots` shows them. "+
			"To delete their data too, run this again with --snapshots.", len(in.snapshots.contents)))
		in.snapshots.contents = nil
	}
	return in, nil
}

func (s *session) purgeSnapshots(cmd *cobra.Command, in snapshotSelection, until time.Time) error {
	purged, failed := in.apply(cmd, snapshottrash.Purge)
	for _, c := range purged {
		switch isGone, heir, err := in.trash.AwaitPurged(cmd.Context(), c, until); {
		case err != nil:
			return errors.Join(failed, err)
		case !isGone:
			s.noteWaiting()
			sayOfSnapshot(cmd, c, "is due for deletion. To see what it waits for: kubectl describe volumesnapshotcontent "+c.Name)
		case heir != "":
			s.exit = exitStuck
			sayOfSnapshot(cmd, c, "has left the trash, but its data is kept, because volumesnapshotcontent/"+heir+" has the same snapshot.")
		default:
			sayOfSnapshot(cmd, c, "is deleted.")
		}
	}
	return failed
}

func (s *session) noteWaiting() {
	if s.exit == exitOK {
		s.exit = exitWaiting
	}
}

// runWithSnapshots restores a snapshot, or claims, or with --all both.
func (o *restoreOptions) runWithSnapshots(cmd *cobra.Command, args []string) error {
	if target, isSnapshot := snapshotTarget(args); isSnapshot && !o.all {
		return o.restoreOneSnapshot(cmd, target)
	}
	err := o.run(cmd, args)
	isWellFormed := len(args) == 0 && o.name == ""
	if !o.all || !isWellFormed || o.cancel {
		return err
	}
	if mayBeDeclined := err != nil && o.replace && !o.yes && !o.dryRun; mayBeDeclined {
		return errors.Join(err, o.sayOfSkippedSnapshots(cmd))
	}
	return errors.Join(err, o.restoreAllSnapshots(cmd))
}

func (o *restoreOptions) sayOfSkippedSnapshots(cmd *cobra.Command) error {
	trash, namespace, err := o.snapshotTrash()
	if err != nil {
		return err
	}
	targets, err := trash.Targets(cmd.Context(), namespace)
	if len(targets) > 0 {
		tell(cmd, fmt.Sprintf("Snapshots left in the trash: %d. To restore them, and the claims whose names are free: "+
			"kubectl outrigger restore --all -n %s", len(targets), namespace))
	}
	return unlessForbidden(cmd, err)
}

func (o *restoreOptions) restoreOneSnapshot(cmd *cobra.Command, target snapshottrash.Target) error {
	switch {
	case o.replace:
		return errors.New("--replace is for claims; to restore a snapshot beside one that has its name, use --as")
	case o.cancel:
		return errors.New("--cancel is for claims; finish a snapshot's restore by running it again, and then delete the VolumeSnapshot")
	case cmd.Flags().Changed("as") && len(validation.IsDNS1123Subdomain(o.name)) > 0:
		return fmt.Errorf("--as names the new VolumeSnapshot here, and %q is no such name; to act as another user, use --impersonate", o.name)
	}
	trash, namespace, err := o.snapshotTrash()
	if err != nil {
		return err
	}
	target.Namespace = namespace
	result, err := o.restoreSnapshot(cmd, trash, snapshottrash.Request{Target: target, Namespace: *o.kube.Namespace, Name: o.name})
	if err != nil {
		return err
	}
	o.noteUnready(result)
	return show(cmd.OutOrStdout(), o.output, result, o.printSnapshot)
}

// restoreAllSnapshots leaves standard output to the claims if a script reads it.
func (o *restoreOptions) restoreAllSnapshots(cmd *cobra.Command) error {
	trash, namespace, err := o.snapshotTrash()
	if err != nil {
		return err
	}
	targets, err := trash.Targets(cmd.Context(), namespace)
	if err != nil {
		return unlessForbidden(cmd, err)
	}
	out := cmd.OutOrStdout()
	if o.output != "" {
		out = cmd.ErrOrStderr()
	}
	results, failures := make([]snapshottrash.Result, len(targets)), make([]error, len(targets))
	var group errgroup.Group
	group.SetLimit(restoresAtOnce)
	for i, target := range targets {
		group.Go(func() error {
			results[i], failures[i] = o.restoreSnapshot(cmd, trash, snapshottrash.Request{Target: target})
			return nil
		})
	}
	_ = group.Wait() // failures has the errors
	for i, result := range results {
		if failures[i] == nil {
			failures[i] = show(out, "", result, o.printSnapshot)
			o.noteUnready(result)
		}
	}
	return errors.Join(failures...)
}

func (o *restoreOptions) restoreSnapshot(
	cmd *cobra.Command, trash snapshottrash.Trash, req snapshottrash.Request,
) (snapshottrash.Result, error) {
	ctx, cancel := context.WithTimeout(cmd.Context(), o.timeout)
	defer cancel()
	req.DryRun = o.dryRun
	return trash.Restore(ctx, req)
}

func (o *restoreOptions) noteUnready(r snapshottrash.Result) {
	if !r.Ready && !o.dryRun {
		o.noteWaiting()
	}
}

func (o *restoreOptions) printSnapshot(p *page, r snapshottrash.Result) {
	name := fmt.Sprintf("volumesnapshot/%s in %s", r.Snapshot, r.Namespace)
	switch {
	case o.dryRun:
		p.row(name + " would be restored.")
	case r.Ready && (r.DeletionHadBegun || r.WasNeverReady):
		p.row(name + " is restored, but its data is not certain.")
	case r.Ready:
		p.row(name + " is restored, and ready to use.")
	default:
		p.row(fmt.Sprintf("%s exists again, and is not ready yet. To see why: kubectl outrigger explain volumesnapshot/%s -n %s",
			name, r.Snapshot, r.Namespace))
	}
	if r.DeletionHadBegun {
		p.row("  Its deletion was due, and the driver may have carried it out. Check the data before you rely on it.")
	}
	if r.WasNeverReady {
		p.row("  It was deleted before it was ready, and not every driver tells whether it was finished. Check the data before you rely on it.")
	}
	if r.Policy == "Retain" {
		p.row("  Its policy stays Retain.")
	}
}

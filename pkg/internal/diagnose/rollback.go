package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Rollback says whether upstream's sidecars could take over now.
type Rollback struct {
	// Clean is true only if that is certain.
	Clean bool `json:"clean"`
	// Blockers would leak a volume or break a class. Notes are changes to expect.
	Blockers []string `json:"blockers,omitempty"`
	Notes    []string `json:"notes,omitempty"`
}

func (v *view) rollback(driver string) Rollback {
	var r Rollback
	add := func(to *[]string, what string, objects []string) {
		if len(objects) > 0 {
			*to = append(*to, fmt.Sprintf("%s: %s.", what, names(objects)))
		}
	}
	var open, damaged, unread, parameters, annotations, trashed, delayed, wiping []string
	for _, j := range v.Journals {
		if j.Driver != driver {
			continue
		}
		if j.Damage != "" {
			damaged = append(damaged, j.Namespace+"/"+j.Name)
		}
		for _, record := range j.Records {
			open = append(open, record.Volume)
		}
	}
	for _, kind := range []Kind{Journals, Classes, Volumes} {
		if !v.read(kind) {
			unread = append(unread, string(kind))
		}
	}
	for _, class := range v.Classes {
		if class.Provisioner == driver && hasOwnKey(class.Parameters) {
			parameters = append(parameters, class.Name)
		} else if class.Provisioner == driver && hasOwnKey(class.Annotations) {
			annotations = append(annotations, class.Name)
		}
	}
	for i := range v.Volumes {
		pv := &v.Volumes[i]
		switch _, inTrash := DeleteAt(pv); {
		case volumeDriver(pv) != driver:
		case inTrash:
			trashed = append(trashed, pv.Name)
		case pv.Annotations[wellknown.AnnDeleteAfter] != "" && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete:
			delayed = append(delayed, pv.Name)
		case pv.Annotations[wellknown.AnnWiping] != "":
			wiping = append(wiping, pv.Name)
		}
	}
	add(&r.Blockers, "Open journal records, whose volumes could leak", open)
	add(&r.Blockers, "Unreadable journals, which may hold open records", damaged)
	add(&r.Blockers, "Classes whose "+wellknown.Prefix+" parameters upstream would pass to the driver", parameters)
	add(&r.Blockers, "Could not be checked", unread)
	add(&r.Notes, "Classes whose "+wellknown.Prefix+" annotations upstream would ignore", annotations)
	add(&r.Notes, "Volumes that would stay in the trash for good", trashed)
	add(&r.Notes, "Volumes that would lose their delete-after period", delayed)
	add(&r.Notes, "Volumes whose recycling would stop", wiping)
	r.Clean = len(r.Blockers) == 0
	return r
}

func hasOwnKey(keys map[string]string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(keys)), func(key string) bool { return strings.HasPrefix(key, wellknown.Prefix) })
}

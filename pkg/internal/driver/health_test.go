package driver

import (
	"reflect"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
)

func TestAVolumeConditionIsReadFromAnOlderDriversBytes(t *testing.T) {
	abnormal := func(message string) Health {
		return Health{Known: true, Problems: []Problem{{Status: Abnormal, Message: message}}}
	}
	// Each is a VolumeStatus as CSI 1.12 encodes it.
	for name, tt := range map[string]struct {
		encoded string
		want    Health
	}{
		"abnormal":             {"\x0a\x02n1\x12\x07\x08\x01\x12\x03bad", abnormal("bad")},
		"abnormal, no message": {"\x12\x02\x08\x01", abnormal("")},
		"normal":               {"\x12\x04\x12\x02ok", Health{Known: true}},
		"normal, no message":   {"\x12\x00", Health{Known: true}},
		"in two parts":         {"\x12\x02\x08\x01\x12\x05\x12\x03bad", abnormal("bad")},
		"with a later field":   {"\x12\x04\x18\x05\x08\x01\x1a\x01x", abnormal("")},
		"absent":               {"\x0a\x02n1", Health{}},
		"of another type":      {"\x10\x01", Health{}},
		"cut short":            {"\x12\x03\x12\x09o", Health{}},
	} {
		for _, status := range []proto.Message{&csi.ListVolumesResponse_VolumeStatus{}, &csi.ControllerGetVolumeResponse_VolumeStatus{}} {
			if err := proto.Unmarshal([]byte(tt.encoded), status); err != nil {
				t.Fatalf("%s: %v", name, err)
			}
			if got := conditionIn(status); !reflect.DeepEqual(got, tt.want) {
				t.Errorf("%s in a %T: got %+v, want %+v", name, status, got, tt.want)
			}
		}
	}
	if got := conditionIn(new(csi.ListVolumesResponse_Entry).GetStatus()); got.Known {
		t.Errorf("an entry without a status gave %+v", got)
	}
}

func TestHealthKeepsAnUnknownStatusAndNoSecret(t *testing.T) {
	entry := &csi.VolumeHealth{HealthStatuses: []*csi.VolumeHealth_VolumeHealthEntry{
		{Status: csi.VolumeHealthErrorType_INACCESSIBLE, Reason: "Denied", Message: "hunter22 is wrong"},
		{Status: 9, Reason: "MultipathLoss"},
	}}
	want := Health{Known: true, Problems: []Problem{{Inaccessible, "Denied", "*** is wrong"}, {Abnormal, "MultipathLoss", ""}}}
	if got := healthIn(entry, map[string]string{"password": "hunter22"}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got := healthIn(nil, nil); got.Known {
		t.Errorf("an empty reply gave %+v", got)
	}
}

func TestHowADriverIsAskedForHealth(t *testing.T) {
	for _, tt := range []struct {
		able        Capabilities
		lists, gets bool
	}{
		{Capabilities{List: true, GetVolume: true}, false, false},
		{Capabilities{VolumeCondition: true}, false, false},
		{Capabilities{VolumeCondition: true, List: true}, true, false},
		{Capabilities{VolumeCondition: true, GetVolume: true}, false, true},
		{Capabilities{VolumeCondition: true, List: true, GetHealth: true}, false, true},
		{Capabilities{ListHealth: true, GetHealth: true}, true, true},
	} {
		if lists, gets := tt.able.ListsHealth(), tt.able.GetsHealth(); lists != tt.lists || gets != tt.gets {
			t.Errorf("%+v: lists %t, gets %t", tt.able, lists, gets)
		}
	}
}

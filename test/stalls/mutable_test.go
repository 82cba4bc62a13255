package stalls_test

func waitsOfMutableKeys() []wait {
	return []wait{
		{
			site: "mutable.Follower.apply", says: "is sent once more after --late-call-wait", wayOut: "call.LateHint",
			unplayed: "TestACallThatLandsLateDoesNotUndoALaterEdit plays it",
		},
		{
			site: "resize.modifier.awaitMutableCall", says: "the change waits for --late-call-wait", wayOut: "late.Await",
			unplayed: "TestACallThatLandsLateDoesNotUndoAChangeOfClass plays it",
		},
	}
}

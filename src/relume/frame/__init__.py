"""Everything around the network: lanes, history, blending, optical flow and cuts."""

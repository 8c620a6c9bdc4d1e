"""Video as the packets of its own codec. PyAV is imported only when a frame is decoded or encoded."""

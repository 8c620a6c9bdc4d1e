"""Plans the work, writes each task as a part, and joins the parts."""

-- Raises the usage to a replica's copy of it, wherever Redis has lost some.
--
-- Input:  tenants  optional: [tenant, since when it is counted, field -> total]
--         reports  optional: replica -> [number, time], which those totals include
-- Result: Redis's time in milliseconds
--include lib/fence
--include lib/usage

for _, row in ipairs(input.tenants or {}) do
  local tenant, stored = row[1], read_hash(key('usage', row[1]))
  list_tenant(tenant, row[2])
  for field, total in pairs(row[3]) do
    if total > (tonumber(stored[field]) or 0) then
      redis.call('HSET', key('usage', tenant), field, whole(total))
      note_change(tenant)
    end
  end
end
local reports = read_reports()
for id, report in pairs(input.reports or {}) do
  write_report(reports, id, report[1], report[2])
end
return now()

-- Raises the usage to a replica's copy of it, wherever Redis has lost some.
--
-- Input:  tenants  optional: [tenant, since when it is counted, field -> total]
--         reports  optional: replica -> [number, time], which those totals include
-- Result: Redis's time in milliseconds
local usage, util = require('usage'), require('util')

return require('transaction').run(function(tx, input)
  for _, row in ipairs(input.tenants or {}) do
    local tenant, stored = row[1], util.read_hash(tx:key('usage', row[1]))
    usage.list_tenant(tx, tenant, row[2])
    for field, total in pairs(row[3]) do
      if total > (tonumber(stored[field]) or 0) then
        redis.call('HSET', tx:key('usage', tenant), field, util.whole(total))
        usage.note_change(tx, tenant)
      end
    end
  end
  local reports = usage.read_reports(tx)
  for id, report in pairs(input.reports or {}) do
    usage.write_report(tx, reports, id, report[1], report[2])
  end
  return tx:now_ms()
end)
